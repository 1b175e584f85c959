"""The batches that the model trains on differ between ranks, and do not come again because a seed is reset."""

from __future__ import annotations

import ast
import functools
from typing import Any

import torch
from torch import Tensor, nn

from firstfault_probe.crash.frames import Site, running_sites
from firstfault_probe.crash.objects import is_of
from firstfault_probe.training import search, source
from firstfault_probe.training.inputs import seeds
from firstfault_probe.training.inputs.loaders import Loaders
from firstfault_probe.training.loop import Loop, Observer
from firstfault_probe.training.readings import fingerprint, joined, plain_tensors, samples_of

TOPIC = "batches"
FIRST_BATCHES = 3
MAX_CALLS = 4  # of models in one pass. A GAN's noise may be the same on all ranks, and its images not.
MAX_BATCHES = 128  # that are followed where the source resets a seed in the loop


class Batches(Observer):
    def __init__(self, loop: Loop, loaders: Loaders) -> None:
        super().__init__(loop)
        self.loaders = loaders
        self._samples: list[Tensor] = []  # of the pass under way
        self._left = FIRST_BATCHES
        self._prints: list[str] = []
        self._group: list[int] = []  # the ranks that average their gradients
        self._reset: seeds.Reset | None = None
        self._sites: list[Site] = []
        self._loader_site: Site | None = None

    def model_called(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._left and len(self._samples) < MAX_CALLS and torch.is_grad_enabled():
            if given := [each for each in plain_tensors([args, kwargs]) if each.grad_fn is None]:
                self._samples.append(joined(samples_of(given)))
            self._group = self._group or _data_parallel_ranks(model)

    def optimizer_made(self, optimizer: Any) -> None:
        if self._prints:  # another run
            self._left, self._reset = 0, None

    def before_backward(self, roots: list[Tensor]) -> None:
        if not self._samples:
            return
        samples, self._samples = self._samples, []
        if not self._sites:
            self._sites = running_sites()
            self._loader_site = self.loaders.latest.built_at if self.loaders.latest else None
            self._reset = seeds.reset_in(self._sites) if self.findings.wants("seed-reset-in-loop") else None
            self._left = MAX_BATCHES if self._reset else self._left
        self._left = max(self._left - 1, 0)
        if self._reset and self._left:
            self.loop.inspect(2)
        self.loop.readings.ask(samples, functools.partial(self._judge, self.loop.step))

    def _judge(self, step: int, values: list[float]) -> None:
        prints = self._prints
        prints.append(fingerprint(values))
        if len(prints) == FIRST_BATCHES and len(self._group) > 1:
            self._compare_ranks(step)
        period = len(prints) - FIRST_BATCHES
        if self._reset and period > 0 and prints[period:] == prints[:FIRST_BATCHES]:
            reset, self._reset, self._left = self._reset, None, 0
            # A function that draws the same samples for each epoch stands for a fixed data set.
            if period == 1 or reset.is_in_loop_itself or reset.shuffles:
                summary = f"The same batches come again every {period} steps." if period > 1 else _ONE_BATCH
                self.findings.tell("seed-reset-in-loop", summary, origin=reset.site, step=step)

    def _compare_ranks(self, step: int) -> None:
        board = self.loop.board
        board.post(TOPIC, prints=self._prints)
        others = {note["rank"]: note["prints"] for note in board.read(TOPIC)}
        if len(set(self._prints)) > 1 and all(others.get(rank) == self._prints for rank in self._group):
            self.findings.tell(
                "ranks-same-batches",
                f"All {len(self._group)} ranks trained on the same first {FIRST_BATCHES} batches.",
                origin=self._sharding_site() if self._loader_site else self._seed_site(),
                step=step,
                has_loader=self._loader_site is not None or None,
            )

    def _sharding_site(self) -> Site | None:
        """A sampler that is there and does not do its work is the mistake, and otherwise the loader that has none."""
        statement = source.statement_at(self._loader_site)
        if statement and "sampler" in ast.unparse(statement.node):
            samplers = search.matching(statement.siblings, search.calls("DistributedSampler"))
            return search.only(samplers) or self._loader_site
        return self._loader_site

    def _seed_site(self) -> Site | None:
        loops = seeds.loops_around(self._sites)
        feeding = search.called_from([each for loop in loops for each in (loop.header, *loop.before)])
        return seeds.seeding_for_all_ranks(feeding) or seeds.seeding_for_all_ranks(search.nearby_statements())


_ONE_BATCH = "Every step is given the same batch."


def _data_parallel_ranks(model: nn.Module) -> list[int]:
    """The ranks of DDP's or FSDP's group. Those that split one model between them must share their batches."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return list(torch.distributed.get_process_group_ranks(model.process_group))
    if is_of(model, "torch.distributed.fsdp", "FSDPModule"):
        mesh = getattr(next(model.parameters(), None), "device_mesh", None)
        if mesh is not None and mesh.ndim == 1 and "cp" not in "".join(mesh.mesh_dim_names or ()):
            return list(mesh.mesh.tolist())
    return []
