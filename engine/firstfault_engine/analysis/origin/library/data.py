"""Datasets and loaders: from a sample to a batch."""

from dataclasses import replace
from typing import Any

from firstfault_engine.analysis.origin.core.joining import join
from firstfault_engine.analysis.origin.core.machine import Machine
from firstfault_engine.analysis.origin.core.stubs import Call, attempt, stub
from firstfault_engine.analysis.origin.core.values import (
    Items,
    Object,
    Step,
    Table,
    Tensor,
    Unknown,
    Value,
    constant,
    is_a,
    same_size,
    span_of,
    type_name,
)
from firstfault_engine.analysis.origin.library.tensors import is_arranged

LISTED_SAMPLES = 6  # of a batch that a collate function is given

_SCALARS = {"int": "int64", "float": "float64", "bool": "bool"}


@stub("TensorDataset.__init__")
def _build_tensors(call: Call) -> None:
    parts = call.arguments[1:]
    call.receiver.attributes = {"tensors": call.new(Items("tuple", [*map(_as_handed_over, parts)]))}
    for part in parts:
        call.machine.uses(part, "tensor", None if type_name(part.data) in ("Tensor", "") else False)
    for part in parts[1:]:
        first, second = (call.machine.length(each) for each in (parts[0], part))
        call.machine.need("lengths", same_size(first, second), left=parts[0], right=part, first=first, second=second)


@stub("TensorDataset.__len__")
def _tensors_length(call: Call) -> Any:
    return call.machine.length(call.receiver.attributes["tensors"].data.items[0])


@stub("TensorDataset.__getitem__", "self key")
def _tensors_item(call: Call) -> Any:
    machine, parts = call.machine, call.receiver.attributes["tensors"].data.items
    return Items("tuple", [Value(machine.item(part, call["key"]).data, part.step) for part in parts])


@stub("Subset.__len__")
def _subset_length(call: Call) -> Any:
    return call.receiver.state.get("length") or call.machine.length(call.receiver.attributes["indices"])


@stub("Subset.__getitem__", "self key")
def _subset_item(call: Call) -> Any:
    return call.machine.item(call.receiver.attributes["dataset"], call["key"])


@stub("ConcatDataset.__len__")
def _concat_length(call: Call) -> Any:
    parts = call.receiver.attributes["datasets"].data
    return sum(constant(call.machine.length(each)) for each in parts.items) if parts.skipped == 0 else Unknown("int")


@stub("ConcatDataset.__getitem__")
def _concat_item(call: Call) -> Any:
    return join([call.machine.item(each, call.new(0)) for each in call.receiver.attributes["datasets"].data.items])


@stub("torch..random_split", "dataset lengths")
def _random_split(call: Call) -> Any:
    machine, lengths = call.machine, call["lengths"].data.items
    total, counts = machine.length(call["dataset"]), [each.data for each in lengths]
    if all(isinstance(each, float) for each in counts) and total.number is not None:
        counts = [int(each * total.number) for each in counts]
        for at in range(total.number - sum(counts) if abs(sum(each.data for each in lengths) - 1) < 1e-9 else 0):
            counts[at % len(counts)] += 1
    given = sum(counts) if all(type(each) is int for each in counts) else None
    fits = None if given is None or total.number is None else given == total.number
    rest = total.number - sum(counts[:-1]) if total.number is not None and given is not None else None
    machine.need(
        "split",
        fits,
        dataset=call["dataset"],
        total=total,
        got=given,
        first=lengths[0],
        last=lengths[-1],
        rest=rest,
        parts=len(counts),
    )
    parts = [machine.build("Subset", dataset=call["dataset"]) for _ in counts]
    for part, count in zip(parts, counts, strict=True):
        part.data.state["length"] = call.new(count if type(count) is int else Unknown("int"))
    return Items("list", parts)


@stub("DataLoader.__init__")
def _build_loader(call: Call) -> None:
    count = call.machine.length(call["dataset"])
    if size := call.get("batch_size"):
        call.machine.use_size(size)
    call.machine.need(
        "not-empty", None if count.number is None else count.number > 0, value=call["dataset"], length=count
    )


@stub("DataLoader.__len__")
def _loader_length(call: Call) -> Any:
    call.machine.latest["loader"] = call.arguments[0]
    count = _plan(call.machine, call.receiver)[1]
    return Unknown("int") if count is None else count


def _plan(machine: Machine, loader: Object) -> tuple[list[Value], int | None]:
    """The size of the first batch, and of the last where it differs; and how many batches there are."""
    given = loader.attributes.get("batch_size")
    size = given.number if given else None if "batch_sampler" in loader.attributes else 1
    total = None if "sampler" in loader.attributes else machine.length(loader.attributes["dataset"]).number
    if given:
        machine.uses(given, "size", None if type_name(given.data) in ("int", "", "NoneType") else False)
    first = Value(size or Unknown("int"), replace(loader.built, by="batch"))
    drops = getattr(loader.attributes.get("drop_last"), "data", False) is True
    if not size or total is None:
        return [first] + [Value(Unknown("int"), replace(loader.built, by="last-batch"))] * (not drops), None
    whole, rest = divmod(total, size)
    short = [Value(rest, replace(loader.built, by="last-batch"))] if rest and not drops else []
    loader.attributes |= {"samples": machine.new(total), "last_batch": short[0] if short else first}
    loader.attributes["batches"] = machine.new(whole + len(short))
    return [first] * min(whole, 2) + short, whole + len(short)


@stub("DataLoader.__iter__")
def batches(call: Call) -> Any:
    machine, loader = call.machine, call.receiver
    machine.latest["loader"] = call.arguments[0]
    sizes, count = _plan(machine, loader)
    if "samples" not in loader.state or machine.is_at_crash:
        loader.state["samples"] = samples_of(machine, loader.attributes["dataset"])
    samples, collate = loader.state["samples"], loader.attributes.get("collate_fn")
    if not samples:
        return Items("list", [], 0 if count == 0 else None)
    result = []
    for size in sizes:
        if collate and collate.data is not None:
            listed = [*samples[: LISTED_SAMPLES - 1], join(samples)][-(size.number or LISTED_SAMPLES) :]
            skipped = None if size.number is None else size.number - len(listed)
            result.append(machine.call(collate, [Value(Items("list", listed, skipped), loader.built)]))
        else:
            result.append(collated(machine, samples, size, call.arguments[0]))
    return Items("list", result, None if count is None else count - len(result))


def samples_of(machine: Machine, dataset: Value) -> list[Value]:
    """Some of its samples, the first and the last among them."""
    if isinstance(dataset.data, Object) and not machine.method(dataset, "__iter__"):
        count = machine.length(dataset).number
        whole = dataset.data.attributes["dataset"] if is_a(dataset.data, "Subset") else dataset
        is_uniform = is_a(whole.data, "TensorDataset", "ConcatDataset")
        keys = Items("range", [machine.unknown("int")]) if count is None else machine.counting(range(count))
        if is_uniform:
            keys.items = keys.items[:1]
        if machine.method(dataset, "__len__"):
            machine.latest["dataset_length"] = machine.length(dataset)
        samples = machine.mapped(keys, lambda key: machine.item(dataset, key)).items
        samples = samples if is_uniform else [*map(_as_handed_over, samples)]
        machine.latest.pop("dataset_length", None)
        return samples
    return machine.iterate(dataset).items


def collated(machine: Machine, samples: list[Value], size: Value, loader: Value, depth: int = 0) -> Value:
    """What the default collate function makes of the samples."""
    machine.spend(len(samples) // 8)
    for each in samples:
        for possible in filter(None, (each, each.other)):
            if possible.data is None or isinstance(possible.data, Object):
                machine.uses(possible, "sample", False)
    samples = [each for each in samples if each.data is not None] or samples
    sample = join(samples)
    data = sample.data
    if isinstance(data, Table) and depth < 4:
        columns = {key: [each.data.values[key] for each in samples] for key in data.values}
        values = {key: collated(machine, column, size, loader, depth + 1) for key, column in columns.items()}
        return Value(replace(data, values=values, keys=dict(data.keys), read=set()), sample.step)
    if isinstance(data, Items) and depth < 4:
        machine.need("samples-alike", True if data.length is not None else None, sample=sample, loader=loader)
        with attempt():
            rows = zip(*(each.data.items for each in samples), strict=True)
            parts = [collated(machine, list(column), size, loader, depth + 1) for column in rows]
            return Value(Items("list", parts, data.skipped), handing_over(sample) if depth else machine.step("batch"))
        return Value(Items("list", [], None), sample.step)
    if type_name(data) == "str":
        return machine.new(Items("tuple", [sample], size.number and size.number - 1), "batch")
    if isinstance(data, Tensor):
        varying = next((each for each in data.sizes or () if getattr(each.data, "varies", False)), None)
        is_met = False if varying else None if data.sizes is None or None in [e.number for e in data.sizes] else True
        machine.need("samples-alike", is_met, sample=sample, loader=loader, size=varying)
        return Value(replace(_stacked(data, size), device=_batch_device(machine, data.device)), sample.step)
    if type_name(data) in _SCALARS:
        step = handing_over(sample)
        span = Value(span_of(sample), step)
        tensor = Tensor(
            [size], Value(_SCALARS[type_name(data)], step), Value(data, step), span, device=_batch_device(machine, None)
        )
        return Value(tensor, sample.step)
    return Value(Unknown(), handing_over(sample) if sample.step.by == "element" else sample.step)


def _batch_device(machine: Machine, own: Value | None) -> Value:
    return own if own and own.data != "cpu" else machine.latest.get("framework") or machine.new("cpu", "batch")


def _stacked(sample: Tensor, size: Value) -> Tensor:
    return replace(sample, sizes=None if sample.sizes is None else [size, *sample.sizes], type="Tensor", writes=[])


def _as_handed_over(value: Value) -> Value:
    """Raw data are as they are: what can be changed is how the dataset hands them over, so that is their origin."""
    data = value.data
    if isinstance(data, Items) and data.type == "tuple":
        return replace(value, data=replace(data, items=[*map(_as_handed_over, data.items)]))
    if isinstance(data, Table):
        return replace(
            value, data=replace(data, values={key: _as_handed_over(each) for key, each in data.values.items()})
        )
    if not isinstance(data, Tensor) or value.step.by not in ("element", "return", "argument"):
        return value
    part, step = replace(data), handing_over(value)
    if not is_arranged(data):
        part.layout = Value(data, step)
    if data.type == "ndarray" and data.dtype.step.by != "astype":
        part.dtype = Value(data.dtype.data, step)
    if data.span.step.by in ("randint", "integers", "choice"):
        part.span = Value(data.span.data, step)
    return replace(value, data=part)


def handing_over(value: Value) -> Step:
    """The step at which a sample's part is listed, as the origin of what it is."""
    return replace(value.step, before=None, by="sample", about={"sample": value})
