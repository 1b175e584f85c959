"""Adds the checks of the loss, the data and loading to the loop."""

from __future__ import annotations

from firstfault_probe.training.inputs.batches import Batches
from firstfault_probe.training.inputs.exhaustion import Exhaustion
from firstfault_probe.training.inputs.generators import WorkerGenerators
from firstfault_probe.training.inputs.loaders import Loaders
from firstfault_probe.training.inputs.loading import Loading
from firstfault_probe.training.inputs.losses import Losses
from firstfault_probe.training.inputs.scale import Scale
from firstfault_probe.training.loop import Loop


def watch_inputs(loop: Loop) -> None:
    loaders, losses = Loaders(loop), Losses(loop)
    for observer in (Exhaustion(loop), Loading(loop), loaders, losses, Batches(loop, loaders), Scale(loop, loaders)):
        loop.add(observer)
    WorkerGenerators(loop)
    if loop.findings.is_deep:
        from firstfault_probe.training.inputs.deep.leaks import Leaks

        loop.add(Leaks(loop, loaders, losses.labels))
