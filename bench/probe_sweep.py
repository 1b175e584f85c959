"""Runs torch's own operator and module samples under the probe, forward and backward, beside a run without it.

    python bench/probe_sweep.py [--only TEXT ...] [--samples N] [--dtype float16] [--jobs 2]

Each operator or module gets a process of its own, so a crash or a hang is one more finding. It exits 1 if it finds
anything that KNOWN does not explain. The "gpu path" is the full probe as it works on a GPU, with checks held back.
"""

import argparse
import contextlib
import copy
import gc
import io
import itertools
import multiprocessing
import signal
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map_only

from firstfault_probe import probe
from firstfault_probe.full import checker

MODES = ("full", "gpu path", "light")
SECONDS_FOR_ONE = 1800

# What is known to differ, by the kind of finding. docs/probe.md gives the reasons.
KNOWN: dict[str, set[str]] = {"differs": {"prod", "masked.prod", "nn.LinearCrossEntropyLoss"}}
# Two runs without the probe may agree by chance: on uninitialised memory, or on how LAPACK's buffers are aligned.
VARYING = ("empty", "new_empty", "linalg.lstsq")

Sample = Callable[[], tuple[nn.Module, tuple[Any, ...], dict[str, Any]]]  # makes a fresh model and its arguments


class Result(NamedTuple):
    counts: Counter[str]
    findings: dict[tuple[str, str], str]  # by kind and mode, the first example


class Operator(nn.Module):
    """The light probe sees only modules."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def operator_samples(info: Any, dtype: torch.dtype) -> Iterator[Sample]:
    if info.supports_dtype(dtype, "cpu"):
        needs_gradient = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
        for each in info.sample_inputs("cpu", dtype, requires_grad=needs_gradient):
            yield lambda each=each: (Operator(info), *fresh(((each.input, *each.args), each.kwargs)))


def module_samples(info: Any, dtype: torch.dtype) -> Iterator[Sample]:
    for training in (True, False) if info.train_and_eval_differ else (True,):
        for each in info.module_inputs_func(info, device="cpu", dtype=dtype, requires_grad=True, training=training):
            if each.forward_input is not None:

                def make(each: Any = each, training: bool = training) -> Any:
                    args, kwargs = fresh((each.constructor_input.args, each.constructor_input.kwargs))
                    model = info.module_cls(*copy.deepcopy(args), **kwargs).to(dtype).train(training)
                    return model, *fresh((each.forward_input.args, each.forward_input.kwargs))

                yield make


def fresh(values: Any) -> Any:
    """An operator may write to its arguments. A deep copy keeps their strides and offsets."""
    return tree_map_only(Tensor, lambda x: copy_of(x.detach()).requires_grad_(x.requires_grad), values)


def copy_of(tensor: Tensor) -> Tensor:
    return copy.deepcopy(tensor) if tensor.layout is torch.strided else tensor.clone()


def run(sample: Sample, mode: str | None) -> tuple[list[Any], str]:
    """The outputs, the arguments afterwards and the gradients; and what the probe printed."""
    torch.manual_seed(0)
    model, args, kwargs = sample()
    with contextlib.ExitStack() as stack:
        printed = stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        if mode == "gpu path":
            stack.enter_context(mock.patch.object(checker, "must_wait_for", lambda _: True))
        if mode:
            stack.enter_context(probe(light=mode == "light", keep_going=True))
        outputs = tree_leaves(model(*args, **kwargs))
        if ends := [each for each in outputs if isinstance(each, Tensor) and each.requires_grad]:
            torch.autograd.backward(ends, [torch.ones_like(each) for each in ends])
    given = [each for each in (*tree_leaves((args, kwargs)), *model.parameters()) if isinstance(each, Tensor)]
    return [*outputs, *given, *model.buffers(), *(each.grad for each in given if each.is_leaf)], printed.getvalue()


def difference(got: list[Any], wanted: list[Any]) -> str:
    try:
        torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)
    except AssertionError as error:
        return " ".join(str(error).split())
    return ""


def is_finite(values: list[Any]) -> bool:
    tensors = (torch.as_tensor(each) for each in values if isinstance(each, Tensor | float))
    return all(each.detach().to_dense().isfinite().all() for each in tensors)


def examine(name: str, samples: Iterator[Sample]) -> Result:
    result = Result(Counter(), {})
    for number, sample in enumerate(samples):
        try:
            wanted, _ = run(sample, None)
            is_repeatable = not name.startswith(VARYING) and not difference(run(sample, None)[0], wanted)
        except Exception:
            result.counts["that fail without the probe"] += 1
            continue
        result.counts["compared" if is_repeatable else "run, whose results vary without the probe"] += 1
        for mode in MODES:
            for kind, detail in findings(sample, mode, wanted, is_repeatable):
                result.findings.setdefault((kind, mode), f"sample {number}: {detail[:200]}")
    return result


def findings(sample: Sample, mode: str, wanted: list[Any], is_repeatable: bool) -> Iterator[tuple[str, str]]:
    try:
        got, printed = run(sample, mode)
    except Exception as error:
        yield "raises", " ".join(repr(error).split())
        return
    if is_repeatable and (detail := difference(got, wanted)):
        yield "differs", detail
    for line in printed.splitlines():
        if "| note: " in line:
            yield "note", line.partition("note: ")[2]
        elif "| fault: " in line and is_repeatable and is_finite(wanted):
            yield "fault, though all is finite", line.partition("fault: ")[2]


def work(name: str, samples: Iterator[Sample], answers: Connection) -> None:
    signal.alarm(SECONDS_FOR_ONE)
    torch.manual_seed(0)
    answers.send(examine(name, samples))


def sweep(entries: dict[str, Iterator[Sample]], jobs: int) -> Iterator[tuple[str, Result]]:
    forking = multiprocessing.get_context("fork")  # The samples take long to import.
    waiting, running = list(entries), {}
    while waiting or running:
        while waiting and len(running) < jobs:
            name, (reading, writing) = waiting.pop(0), forking.Pipe(duplex=False)
            process = forking.Process(target=work, args=(name, entries[name], writing))
            process.start()
            writing.close()
            running[reading] = name, process
        for reading in wait(list(running)):
            name, process = running.pop(reading)
            result = None
            with reading, contextlib.suppress(EOFError):
                result = reading.recv()
            process.join()
            yield name, result or Result(Counter(), {("crashes", "some mode"): f"exit status {process.exitcode}"})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", default=[""], help="names that hold any of these texts")
    parser.add_argument("--samples", type=int, help="of each; the default is all")
    parser.add_argument("--dtype", default="float32", choices=["float32", "float16", "bfloat16", "float64"])
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    dtype = getattr(torch, options.dtype)
    entries = {info.full_name: operator_samples(info, dtype) for info in op_db}
    entries |= {info.name: module_samples(info, dtype) for info in module_db}
    chosen = {
        name: itertools.islice(samples, options.samples)
        for name, samples in entries.items()
        if any(text in name for text in options.only)
    }
    if not chosen:
        parser.error("no operator or module has such a name")
    for mode in MODES:  # What is imported on first use is then imported once.
        difference(*(run(lambda: (nn.Linear(1, 1), (torch.ones(1),), {}), each)[0] for each in (mode, None)))
    gc.freeze()

    counts: Counter[str] = Counter()
    unexplained = set()
    for name, result in sweep(chosen, options.jobs):
        counts += result.counts
        for (kind, mode), detail in result.findings.items():
            is_known = mode != "light" and name in KNOWN.get(kind, ())
            unexplained |= set() if is_known else {name}
            print(f"{'known' if is_known else 'NEW'}  {name}  {mode}  {kind}  {detail}", flush=True)
    print(f"torch {torch.__version__}, {options.dtype}: {len(chosen)} operators and modules")
    print("samples: " + "; ".join(f"{count:,} {what}" for what, count in counts.most_common()))
    print(f"{len(unexplained)} with findings that are not explained")
    return 1 if unexplained else 0


if __name__ == "__main__":
    sys.exit(main())
