"""A DataLoader that feeds training gives other batches from each worker, and another order in each epoch."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils import data
from torch.utils.data.dataloader import _BaseDataLoaderIter

from firstfault_probe.crash.frames import Site, running_sites
from firstfault_probe.crash.objects import stored
from firstfault_probe.identity import ById
from firstfault_probe.training import search, source
from firstfault_probe.training.inputs import generators, seeds
from firstfault_probe.training.loop import Loop, Observer, users_line
from firstfault_probe.training.readings import fingerprint, joined, plain_tensors, samples_of
from firstfault_probe.training.taps import tap

MAX_EPOCHS = 24  # that are inspected for each loader's line and optimizer
MAX_BATCHES = 128  # of an epoch, in which a backward pass is waited for
INDICES = 64  # at the start of an epoch
MIN_INDICES = 10  # different ones, before an equal order is no longer chance
RESTARTS = 4

_SHUFFLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


@dataclass
class Epoch:
    built_at: Site | None  # the line of its loader
    dataset_id: int
    dataset_type: type  # within any `Subset`
    is_stacked: bool  # its samples lie on axis 0
    history: list[Epoch]  # the earlier ones of that line
    passes: int  # before its first batch
    sites: list[Site] = field(default_factory=list)  # that took its first batch
    indices: list[Any] = field(default_factory=list)
    prints: list[str | None] = field(default_factory=list)
    shapes: list[tuple[int, ...]] = field(default_factory=list)  # of the tensors in its first batch
    pids: list[int] = field(default_factory=list)  # of its workers
    batches: int = 0
    trains: bool = False
    is_learnt: bool | None = None  # whether the first call of a model after its first batch was for training
    is_judged: bool = False
    has_ended: bool = False


class Loaders(Observer):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self.latest: Epoch | None = None  # the one that gave the last batch, while it is inspected
        self._built: ById[Site | None] = ById()
        self._epochs: ById[Epoch] = ById()  # by iterator
        self._histories: dict[Site | None, list[Epoch]] = {}
        for undo in (
            tap(data.DataLoader, "__init__", after=self._on_loader),
            tap(_BaseDataLoaderIter, "__init__", self._on_start),
            tap(_BaseDataLoaderIter, "_reset", self._on_start),
            tap(_BaseDataLoaderIter, "_next_index", returned=self._on_index),
            tap(_BaseDataLoaderIter, "__next__", returned=self._on_batch, raised=self._on_end),
        ):
            loop.on_stop(undo)

    def optimizer_made(self, optimizer: Any) -> None:
        """Another run, as in a sweep, may well be given the same batches."""
        self._histories = {}

    def model_called(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.latest and self.latest.is_learnt is None:
            self.latest.is_learnt = model.training and torch.is_grad_enabled()

    def _on_loader(self, loader: Any, *args: Any, **kwargs: Any) -> None:
        self._built[loader] = users_line()

    def _on_start(self, iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        site = self._built.get(loader)
        history = self._histories.setdefault(site, [])
        history[:] = [each for each in history if each.batches]
        self._epochs.pop(iterator)
        if len(history) < MAX_EPOCHS and sum(each.trains for each in history) < 3:
            self._check_restarts(history, loader)
            dataset = _within_subsets(loader.dataset)
            is_stacked = loader.collate_fn is data.default_collate and loader.batch_sampler is not None
            epoch = Epoch(site, id(loader.dataset), type(dataset), is_stacked, list(history), self.loop.passes)
            history.append(epoch)
            self._epochs[iterator] = epoch

    def _on_index(self, index: Any, iterator: Any) -> None:
        epoch = self._epochs.get(iterator)
        if epoch and len(epoch.indices) < INDICES:
            batch = index[:INDICES] if type(index) is list else [index]
            epoch.indices += [each if type(each) is int else None for each in batch]

    def _on_batch(self, batch: Any, iterator: Any) -> None:
        epoch = self._epochs.get(iterator)
        if not epoch or epoch.is_judged:
            return
        self.latest = epoch
        needed = max(2 * iterator._num_workers, 2)
        epoch.batches += 1
        epoch.trains = epoch.trains or (epoch.batches > 1 and self.loop.passes > epoch.passes)
        if len(epoch.prints) < needed:
            tensors = [each for each in plain_tensors(batch) if each.is_cpu]
            epoch.prints.append(fingerprint(joined(samples_of(tensors)).tolist()) if tensors else None)
            if epoch.batches == 1:
                epoch.passes, epoch.sites = self.loop.passes, running_sites()
                epoch.shapes = [tuple(each.shape) for each in tensors]
                epoch.pids = [worker.pid for worker in getattr(iterator, "_workers", ())]
        is_ready = epoch.trains and epoch.batches >= needed and len(epoch.indices) >= MIN_INDICES
        if is_ready or epoch.batches >= MAX_BATCHES:
            self._judge(epoch, iterator)

    def _on_end(self, error: type, iterator: Any) -> None:
        if error is StopIteration and (epoch := self._epochs.get(iterator)):
            epoch.has_ended = True
            if not epoch.is_judged:
                self._judge(epoch, iterator)

    def _judge(self, epoch: Epoch, iterator: Any) -> None:
        """The iterator is asked, as its loader may be gone by now."""
        epoch.is_judged = True
        if epoch.trains and (site := seeds.same_for_each_sample(_within_subsets(iterator._dataset))):
            summary = "The data set sets the same seed for every sample, so all get the same random numbers."
            self.findings.tell("seed-reset-in-loop", summary, origin=site, at=epoch.built_at, step=self.loop.step)
            return
        if epoch.trains and not self._check_order(epoch, iterator._index_sampler) and epoch.pids:
            self._check_workers(epoch, iterator._dataset)
            self._check_generators(epoch, iterator._worker_init_fn)

    def _check_order(self, epoch: Epoch, sampler: Any) -> bool:
        sampler = stored(sampler).get("sampler") if isinstance(sampler, data.BatchSampler) else sampler
        is_distributed = isinstance(sampler, data.DistributedSampler)
        if not (sampler.shuffle if is_distributed else isinstance(sampler, _SHUFFLERS)):
            return False
        earlier = next((each for each in reversed(epoch.history) if each.trains), None)
        shared = epoch.indices[: len(earlier.indices)] if earlier else []
        if earlier is None or len(set(shared)) < MIN_INDICES or shared != earlier.indices[: len(shared)]:
            return False
        is_same_batch = epoch.prints[0] is not None and earlier.prints[0] == epoch.prints[0]
        if earlier.dataset_id != epoch.dataset_id and not is_same_batch:  # the same order of other data
            return False
        if is_distributed:
            loops = [each.header for each in seeds.loops_around(epoch.sites)]
            taking = source.statement_at(epoch.sites[-1]) if epoch.sites else None
            self.findings.tell(
                "sampler-epoch-not-set",
                "The `DistributedSampler` shuffled two epochs into the same order.",
                origin=next((each.site for each in loops if each != taking), epoch.built_at),
                at=next(reversed(epoch.sites), None),
                step=self.loop.step,
                loader=epoch.built_at,
            )
        else:
            reset = seeds.reset_in(epoch.sites, or_after=True)
            summary = "The DataLoader shuffled two epochs into the same order."
            origin = reset.site if reset else None
            self.findings.tell("seed-reset-in-loop", summary, origin=origin, at=epoch.built_at, step=self.loop.step)
        return True

    def _check_workers(self, epoch: Epoch, dataset: Any) -> None:
        """Batches come from the workers in turn. A data set that is one batch over and over is a benchmark's."""
        count = len(epoch.pids)
        first, second = set(epoch.prints[:count]), set(epoch.prints[count:])
        if count < 2 or not isinstance(dataset, data.IterableDataset) or None in first:
            return
        if len(first) == 1 and first != second and len(second) <= 1 and len(epoch.prints) >= count:
            body = [each for each in search.body_of(type(dataset), "__iter__") if not _is_docstring(each)]
            held = [each.site for each in generators.held_by(dataset)]
            self.findings.tell(
                "workers-repeat-batches",
                f"Each of the {count} workers gave the same batches of {type(dataset).__name__}.",
                origin=next(
                    filter(None, [*seeds.seedings(body), *held, *(each.site for each in body)]), epoch.built_at
                ),
                at=epoch.built_at,
                step=self.loop.step,
                workers=count,
            )

    def _check_generators(self, epoch: Epoch, init: Any) -> None:
        notes = self.loop.board.read(generators.TOPIC)
        earlier = [each for each in epoch.history if each.trains and each.pids != epoch.pids]
        # Seeds that go by the worker's number alone do little harm, unless the samples come in the same order too.
        repeating = [each for each in earlier if init is None or each.prints[0] == epoch.prints[0]]
        for note in (each for each in notes if each["pid"] in epoch.pids):
            twins = {each["pid"] for each in notes if (each["name"], each["state"]) == (note["name"], note["state"])}
            in_workers = len(twins & set(epoch.pids)) > 1
            if not in_workers and not any(twins & set(each.pids) for each in repeating):
                continue
            seedings = seeds.seedings(search.body_of(init))
            if note["is_global"]:
                if init is None:  # Torch seeded it, from a generator that was itself reset.
                    continue
                origin = seedings[0] if seedings else epoch.built_at
            else:
                is_set_there = any(note["name"] in ast.unparse(each.node) for each in search.body_of(init))
                origin = seedings[0] if seedings and is_set_there else None
                origin = origin or (note["made_at"] and source.site_in(*note["made_at"].values()))
            self.findings.tell(
                "workers-share-generator",
                f"`{note['name']}` gives the same random numbers in every {'worker' if in_workers else 'epoch'}.",
                origin=origin,
                at=epoch.built_at,
                step=self.loop.step,
                is_global=note["is_global"] or None,
            )
            return

    def _check_restarts(self, history: list[Epoch], loader: Any) -> None:
        """`next(iter(loader))` in each step takes the first batch every time, unless the loader shuffles."""
        recent = history[-RESTARTS:]
        passes = [each.passes for each in recent] + [self.loop.passes]
        if len(recent) < RESTARTS or any(later - each != 1 for each, later in zip(passes, passes[1:])):
            return
        prints = {
            each.prints[0] if each.is_learnt and each.batches == 1 and not each.has_ended else None for each in recent
        }
        size = stored(loader).get("batch_size") or 1
        if len(prints) == 1 and None not in prints and recent[0].sites and _has_more(loader, size):
            summary = f"Each of {RESTARTS} steps began the DataLoader anew, and got the same first batch."
            self.findings.tell("loader-restarted", summary, origin=recent[0].sites[-1], step=self.loop.step)


def _within_subsets(dataset: Any) -> Any:
    return _within_subsets(dataset.dataset) if isinstance(dataset, data.Subset) else dataset


def _has_more(loader: Any, size: int) -> bool:
    """Whether there is a second batch. Only a sampler of torch's is asked."""
    return type(loader.sampler) is data.SequentialSampler and len(loader.sampler) > size


def _is_docstring(statement: source.Statement) -> bool:
    return isinstance(statement.node, ast.Expr) and isinstance(statement.node.value, ast.Constant)
