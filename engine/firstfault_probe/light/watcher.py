"""Collects one number for each module output and gradient, on the device, and reads them all back once a step."""

from __future__ import annotations

import functools
import math
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle, unserializable_hook

from firstfault_probe.compiling import CAN_STAY_COMPILED, is_compiled, is_compiling
from firstfault_probe.identity import IdSet
from firstfault_probe.layers import Layer
from firstfault_probe.light.batches import Batch
from firstfault_probe.light.spikes import Spikes, Step
from firstfault_probe.places import Place, here
from firstfault_probe.record import Field, Record
from firstfault_probe.run import Run, Watcher
from firstfault_probe.tensors import (
    PRECISIONS,
    is_checkable,
    must_wait_for,
    number_in,
    tensors_in,
    unobserved,
)

# Read back early rather than grow without bound in a loop that never steps an optimizer.
MAX_PENDING_READINGS = 20_000
INPUT, BETWEEN, OUTPUT, LOSS, GRADIENT = range(5)

# These return finite values for finite ones, and their input has been checked.
HARMLESS_MODULES = frozenset({"Identity", "Flatten", "GELU", "ReLU", "SiLU", "Sigmoid", "Tanh"})

COMPILED_NOTE = (
    "the model stays compiled, so the light probe sees its output, the loss and the gradients, but not the modules "
    "inside it."
)
BLIND_SPOTS = "single operations, a -Inf alone, or an overflow that ends as zeros inside a module"

_without_autograd = torch._C._AutoDispatchBelowAutograd  # Cheaper than `detach`, which is an operation of its own.


class Reading(NamedTuple):
    what: int
    value: Tensor | float  # NaN or +Inf if the tensor held either; for a gradient, its norm
    step: int
    layer: Layer | None
    place: Place | None = None


class LightWatcher(Watcher):
    def __init__(self, run: Run) -> None:
        self._run = run
        self._readings: list[Reading] = []
        self._batches: list[Batch] = []
        self._spikes = Spikes()
        self._hooks: list[RemovableHandle] = []
        self._hooked = IdSet()
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._checked = IdSet()
        self._dtypes: set[torch.dtype] = set()
        self._batch: Batch | None = None
        self._has_reported = False
        self._is_on = run.is_due

    def model_called(self, model: nn.Module, inputs: tuple[Any, ...], named_inputs: dict[str, Any]) -> None:
        self._is_on = self._run.is_due and not self._has_reported
        if not self._is_on or _is_traced():
            return
        if model not in self._models:
            self._models.add(model)
            for module in model.modules():
                self._watch_gradients(module)
            if CAN_STAY_COMPILED and is_compiled(model):
                self._run.note(COMPILED_NOTE)
        # A loss module is called as a model too, but its inputs are not the batch.
        if next(model.parameters(), None) is not None:
            self._checked.clear()
            self._batch = self._batch or Batch(inputs, named_inputs) if torch.is_grad_enabled() else None
        for tensor in tensors_in([inputs, named_inputs]):
            self._read(INPUT if tensor.grad_fn is None else BETWEEN, tensor, None)

    def module_called(self, inputs: tuple[Any, ...]) -> None:
        running = self._run.layers.running
        if self._is_on and inputs and len(running) > 1 and not self._run.backward_depth:
            self._read(BETWEEN, inputs[0], running[-2])

    def module_returned(self, layer: Layer, output: Any) -> None:
        if not self._is_on:
            return
        if layer.kind in HARMLESS_MODULES and isinstance(output, Tensor):
            self._checked.add(output)
            return
        for value in (output,) if isinstance(output, Tensor) else tensors_in(output, depth=1):
            self._read(OUTPUT, value, layer)
        if (module := layer.module()) is not None and module._parameters:
            self._watch_gradients(module)  # FSDP puts other parameters in place while the module runs.

    def model_returned(self, output: Any) -> None:
        is_training = self._run.steps.has_optimizer and torch.is_grad_enabled()
        if (not is_training and not self._batches) or len(self._readings) > MAX_PENDING_READINGS:
            self.gradients_ready()

    def loss_ready(self, loss: Tensor) -> None:
        if self._is_on and _is_readable(loss):
            self._readings.append(Reading(LOSS, loss.detach().reshape(()), self._run.steps.of_output, None, here(None)))
            batch, self._batch = self._batch or Batch((), {}), None
            batch.learn_from_loss(loss)
            self._batches.append(batch)
            if not self._run.steps.has_optimizer and len(self._batches) > 1:
                self.gradients_ready()

    def gradients_ready(self) -> None:
        readings, batches = self._readings, self._batches
        self._readings, self._batches = [], []
        if not readings or self._has_reported:
            return
        values = _read_back([reading.value for reading in readings])
        bad = [(reading, value) for reading, value in zip(readings, values) if not value < math.inf]
        # NaN in an input may stand for missing data that the model masks, so it counts only if it spreads.
        if any(reading.what != INPUT for reading, _ in bad):
            self._report(*bad[0], batches)
        elif batches:
            self._look_for_spike(readings, values, batches)

    def close(self) -> None:
        for handle in self._hooks:
            handle.remove()
        self.gradients_ready()
        self._settle_spike()

    def _settle_spike(self) -> None:
        if record := self._spikes.settle():
            self._run.report(record)

    def _read(self, what: int, tensor: Any, layer: Layer | None) -> None:
        if not isinstance(tensor, Tensor) or not self._checked.add(tensor) or not _is_readable(tensor):
            return
        self._dtypes.add(tensor.dtype)
        # Either reduction lets a -inf mask pass. The sum is faster, but in fp16 it would overflow by itself.
        with _without_autograd(), unobserved():
            value = _read_if_free(tensor.amax() if tensor.dtype is torch.float16 else tensor.sum())
        if isinstance(value, Tensor) or not value < math.inf:
            self._readings.append(Reading(what, value, self._run.steps.current, layer, here(layer)))

    def _watch_gradients(self, module: nn.Module) -> None:
        """Hook the module's parameters, to see this rank's own gradients before all-reduce and clipping."""
        parameters = dict(module._parameters.items())
        weight = parameters.get("weight")
        for name, parameter in parameters.items():
            if parameter is None or parameter in self._hooked or is_lazy(parameter) or not parameter.requires_grad:
                continue
            # Whatever happens to a bias's gradient happens to its weight's too.
            is_covered = name == "bias" and weight is not None and weight.requires_grad
            if not is_covered and self._hooked.add(parameter):
                hook = functools.partial(self._read_gradient, self._run.layers.of(module))
                self._hooks.append(parameter.register_hook(unserializable_hook(hook)))  # type: ignore[no-untyped-call]

    def _read_gradient(self, layer: Layer, gradient: Tensor) -> None:
        if is_compiling() or not self._is_on:
            return
        try:
            if _is_readable(gradient):
                wide = torch.float32 if gradient.dtype in (torch.float16, torch.bfloat16) else None
                with _without_autograd(), unobserved():
                    norm = _read_if_free(torch.linalg.vector_norm(gradient, dtype=wide))
                self._readings.append(Reading(GRADIENT, norm, self._run.steps.of_output, layer))
        except Exception as error:
            self._run.note_failure("the backward pass", error)

    def _report(self, reading: Reading, value: float, batches: list[Batch]) -> None:
        bad = "NaN or Inf" if math.isnan(value) else "Inf"
        kind, summary = {
            INPUT: ("bad-input", f"an input of the model already held {bad}"),
            BETWEEN: ("module-not-finite", f"the code of {reading.layer or 'the training loop'} made {bad}"),
            OUTPUT: ("module-not-finite", f"{reading.layer} returned {bad}"),
            LOSS: ("module-not-finite", f"the loss function made {bad}"),
            GRADIENT: ("gradient-not-finite", f"the gradient of {reading.layer} was the first to hold {bad}"),
        }[reading.what]
        place = reading.place or Place(None, None, reading.layer)
        record = Record(kind, summary, reading.step, place.fields() + self._closing_fields(reading.step, batches))
        if reading.what == GRADIENT and self._run.steps.scale is not None:
            self._run.report_in_gradients(record)
            return
        self._has_reported = True  # All that follows would be its echo.
        self._settle_spike()
        self._run.report(record)

    def _look_for_spike(self, readings: list[Reading], values: list[float], batches: list[Batch]) -> None:
        scale = self._run.steps.scale or 1.0
        losses = [value / scale for reading, value in zip(readings, values) if reading.what == LOSS]
        squares: dict[Layer, float] = {}
        for reading, value in zip(readings, values):
            if reading.what == GRADIENT and reading.layer is not None:
                squares[reading.layer] = squares.get(reading.layer, 0.0) + (value / scale) * (value / scale)
        norms = {layer: math.sqrt(square) for layer, square in squares.items()}
        circumstances = functools.partial(self._circumstances, batches, losses, self._run.learning_rate)
        step = Step(self._run.steps.current, sum(losses), math.hypot(*norms.values()), norms, circumstances)
        if record := self._spikes.follow(step):
            self._run.report(record)

    def _circumstances(self, batches: list[Batch], losses: list[float], learning_rate: float | None) -> list[Field]:
        worst = max(range(len(losses)), key=losses.__getitem__)
        which = f"micro-batch {worst + 1} of {len(batches)}, " if len(batches) > 1 else ""
        rate = [] if learning_rate is None else [("learning rate", f"{learning_rate:.3g}")]
        return [*batches[worst].fields(which), *rate, ("precision", self._precision())]

    def _closing_fields(self, step: int, batches: list[Batch]) -> list[Field]:
        command = self._run.options.command
        # The update before this step may be what broke the weights.
        start = max(step - 1, 1)
        rerun = f"firstfault probe --from-step {start} -- {command}" if command else f"with probe(from_step={start}):"
        batch = batches[-1].fields("") if batches else []
        return [("precision", self._precision()), *batch, ("cannot see", BLIND_SPOTS), ("full probe", rerun)]

    def _precision(self) -> str:
        return next((name for dtype, name in PRECISIONS.items() if dtype in self._dtypes), "fp32")


def _is_readable(tensor: Tensor) -> bool:
    # The batched gradients of `is_grads_batched` look like plain tensors, but have no storage.
    return not _is_traced() and is_checkable(tensor) and torch._C._has_storage(tensor)


def _is_traced() -> bool:
    return bool(torch._C._get_tracing_state()) or torch._C._are_functorch_transforms_active()


def _read_if_free(value: Tensor) -> Tensor | float:
    """The number itself on a CPU, and otherwise the tensor, to be read back later."""
    return value if must_wait_for(value) else float(number_in(value))


def _read_back(values: list[Tensor | float]) -> list[float]:
    """The values as numbers, with one transfer for each device and dtype."""
    groups: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = {}
    for index, value in enumerate(values):
        if isinstance(value, Tensor):
            groups.setdefault((value.device, value.dtype), {})[index] = value
    numbers = [0.0 if isinstance(value, Tensor) else value for value in values]
    for group in groups.values():
        with torch._C._DisableAutocast(), unobserved():
            for index, number in zip(group, torch.stack(list(group.values())).tolist()):
                numbers[index] = number
    return numbers
