"""Adds the checks of the loss, the data and loading to the loop."""

from __future__ import annotations

from firstfault_probe.training.inputs.batches import Batches
from firstfault_probe.training.inputs.exhaustion import Exhaustion
from firstfault_probe.training.inputs.generators import WorkerGenerators
from firstfault_probe.training.inputs.loaders import Loaders
from firstfault_probe.training.inputs.loading import Loading
from firstfault_probe.training.inputs.losses import Losses
from firstfault_probe.training.inputs.reads import Reads
from firstfault_probe.training.inputs.scale import Scale
from firstfault_probe.training.loop import Loop


def watch_inputs(loop: Loop) -> None:
    reads, loaders = Reads(loop), Loaders(loop)
    losses = Losses(loop, reads)
    checks = [Loading(loop), loaders, losses, Batches(loop, reads, loaders), Scale(loop, reads, loaders)]
    for observer in (Exhaustion(loop), *checks, reads):
        loop.add(observer)
    WorkerGenerators(loop)
    if loop.findings.is_deep:
        from firstfault_probe.training.inputs.deep.leaks import Leaks

        loop.add(Leaks(loop, loaders, losses.labels))
