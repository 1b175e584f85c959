"""A sample's output depends on no other sample, and that of a causal model on no later token."""

from __future__ import annotations

import ast
import contextlib
import functools
import gc
import math
from typing import Any

import torch
from torch import Tensor, nn

from firstfault_probe.crash.frames import Site
from firstfault_probe.training import search, source, taps
from firstfault_probe.training.inputs.deep.copies import Copy
from firstfault_probe.training.inputs.deep.guard import Unrepeatable
from firstfault_probe.training.inputs.deep.tracing import Operation, Trace, changes, is_confined, spread_along
from firstfault_probe.training.inputs.deep.trials import Trial
from firstfault_probe.training.inputs.labels import Labels, NextToken
from firstfault_probe.training.inputs.loaders import Loaders
from firstfault_probe.training.inputs.timeline import built_site
from firstfault_probe.training.loop import Loop, Observer, users_line
from firstfault_probe.training.readings import plain_tensors

MAX_MODELS = 4

_RESHAPES = ("view", "reshape", "view_as", "reshape_as", "unflatten")
_SOFTMAXES = ("softmax", "log_softmax")
_ATTENTIONS = ("scaled_dot_product_attention", "multi_head_attention_forward")
_PRODUCTS = ("matmul", "__matmul__", "bmm", "baddbmm", "einsum")
_TRIANGLES = search.calls("tril", "triu", "generate_square_subsequent_mask")
_FILLS = search.calls("masked_fill", "masked_fill_", "where")


class Leaks(Observer):
    def __init__(self, loop: Loop, loaders: Loaders, labels: Labels) -> None:
        super().__init__(loop)
        self.loaders, self.labels = loaders, labels
        self._tried: set[type] = set()
        self._has_tried_future = False

    def model_called(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        next_token = None if self._has_tried_future else self.labels.next_token
        is_new = type(model) not in self._tried and len(self._tried) < MAX_MODELS
        if not (is_new or next_token) or not torch.is_grad_enabled() or next(model.parameters(), None) is None:
            return
        predicts = next_token is not None and any(each is next_token.layer() for each in model.modules())
        if not (is_new or predicts):
            return
        self._tried.add(type(model))
        self._has_tried_future |= predicts
        with self.loop.paused():
            taps.safely(self._try, model, args, kwargs, next_token if predicts else None)
            gc.collect()  # The copy lies in cycles, and must be gone before the job's own pass needs the memory.

    def _try(self, model: nn.Module, args: Any, kwargs: dict[str, Any], next_token: NextToken | None) -> None:
        with contextlib.suppress(Unrepeatable):
            trial = Trial(Copy(model), args, kwargs)
            # The labels may have shown since which axis is time.
            if next_token is None or next_token.time_axis == 1:
                self._check_samples(trial, is_batch_first=next_token is not None)
            if next_token:
                self._check_future(trial, next_token)

    def _check_samples(self, trial: Trial, is_batch_first: bool) -> None:
        inputs = next((each for each in plain_tensors([trial.args, trial.kwargs]) if each.dim() > 1), None)
        if inputs is None or len(inputs) < 2:
            return
        size = len(inputs)
        run = trial.varying(inputs, functools.partial(_replaced, axis=0))
        shape = trial.output.shape
        if shape[0] % size and (len(shape) != 3 or shape[1] != size):  # It pools the rows, which are then not samples.
            return
        if is_confined(changes(trial.output, run(None)), size):
            return
        if not is_batch_first and self._may_be_time_major(trial, inputs):
            return

        def keeps_samples_apart(operation: Operation, changed: Tensor) -> bool:
            # A view that stands for a transpose may look like one that merges the batch axis with the next.
            is_swap = operation.name in _RESHAPES and operation.shapes[0][:2] == (size, len(changed))
            if is_swap and changed.shape[1:2] == (size,) and len(changed) != size:
                return int(spread_along(changed, 1).sum()) == 1
            return is_confined(changed, size)

        for culprit in trial.spreading(run, keeps_samples_apart)[:1]:
            self._tell_of_samples(culprit, size)

    def _may_be_time_major(self, trial: Trial, inputs: Tensor) -> bool:
        """Whether the samples may lie on axis 1, where each then keeps to itself and is treated alike."""
        epoch = self.loaders.latest
        if epoch and epoch.is_stacked and inputs.shape in epoch.shapes:
            return inputs.shape[0] == inputs.shape[1]
        size = inputs.shape[1]
        if inputs.is_floating_point() and inputs.dim() == 2:
            return False
        if size == 1:
            return True
        axes = [axis for axis, each in enumerate(trial.output.shape) if each % size == 0]
        if not any(
            trial.output.shape[axis] == size or trial.output.shape[axis] == inputs.shape[:2].numel() for axis in axes
        ):
            return False
        changed = changes(trial.output, trial.varying(inputs, functools.partial(_replaced, axis=1))(None))
        if not is_confined(changed, size):
            return False
        # Positions are told apart, by their embeddings, and samples are not.
        alike = trial.varying(inputs, lambda each: each[:, :1].expand_as(each).contiguous())(None)
        for given in trial.sequences:  # A state or a context of each sample's own comes in only there.
            if given.shape[1] == size and not changes(given, given.roll(1, 1)).any():
                return True
        own = [axis for axis in axes if alike.shape[axis] == size]
        return not own or any(not changes(alike, alike.roll(1, axis)).any() for axis in own)

    def _tell_of_samples(self, culprit: Operation, size: int) -> None:
        """Mixing that is meant, by a norm, a graph, a product of pairs or a router, is done by other operations."""
        shape, layer = list(culprit.shapes[0]), culprit.layer
        tell = functools.partial(self.findings.tell, step=self.loop.step, at=culprit.site or users_line())
        start = "Changing one sample changed the outputs of others:"
        if culprit.name in _RESHAPES:
            summary = f"{start} `{culprit.name}` from {shape} to {list(culprit.result.shape)} moves no axis."
            tell("samples-leak", summary, origin=culprit.site, by="reshape")
        elif getattr(layer, "batch_first", True) is False and len(shape) == 3 and shape[0] == size and shape[1] > 1:
            summary = f"{start} {type(layer).__name__} takes axis 0 of {shape} for time."
            tell("samples-leak", summary, origin=built_site(layer), by="layer")
        elif culprit.name in _SOFTMAXES and math.prod(shape[1:]) > 1:
            is_layer = isinstance(layer, (nn.Softmax, nn.LogSoftmax))
            summary = f"{start} `{culprit.name}` runs over the batch axis of {shape}."
            tell("softmax-over-batch", summary, origin=built_site(layer) if is_layer else culprit.site)

    def _check_future(self, trial: Trial, next_token: NextToken) -> None:
        table = trial.copy.copy_of[id(next_token.layer())]
        calls: list[torch.Size] = []

        def change_last_token(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
            calls.append(args[0].shape[:2])
            if len(calls) != next_token.call + 1:
                return None
            # Outside the trace, which must see the same operations in both runs.
            with torch._C.DisableTorchFunction():
                ids = args[0].clone()
                last = ids.select(next_token.time_axis, -1).add_(1)
                if isinstance(table, nn.Embedding):
                    last.remainder_(table.num_embeddings)
            return ids, *args[1:]

        def run(mode: Trace | None) -> Tensor:
            calls.clear()
            with table.register_forward_pre_hook(change_last_token):
                return trial.run(trial.args, trial.kwargs, mode)

        changed = changes(trial.output, run(None))
        shape = calls[next_token.call]
        length = shape[next_token.time_axis]
        if changed.dim() == 3 and changed.shape[:2] != shape:  # the classes first, as the loss takes them
            changed = changed.transpose(1, 2)
        if changed.shape[:2] != shape and len(changed) != shape.numel():
            return
        if not spread_along(changed.reshape(*shape, -1), next_token.time_axis)[:-1].any():
            return

        for culprit in trial.spreading(run, lambda _, changed: is_confined(changed, length))[:1]:
            if found := _blame_for_future(culprit, length):
                self.findings.tell(
                    "model-sees-future",
                    "Changing the last token changed the predictions at earlier positions.",
                    origin=found[0],
                    at=culprit.site or users_line(),
                    step=self.loop.step,
                    by=found[1],
                )


def _replaced(inputs: Tensor, axis: int) -> Tensor:
    """With another sample in place of the last but one, which a recurrence passes on and has no time to forget."""
    changed = inputs.clone()
    changed.select(axis, -2).copy_(inputs.select(axis, 0 if inputs.shape[axis] > 2 else 1))
    return changed


def _blame_for_future(culprit: Operation, length: int) -> tuple[Site | None, str] | None:
    """The line to change, and what kind of layer looked ahead. A router with a capacity does so on purpose."""
    if isinstance(culprit.layer, (nn.RNNBase, nn.Conv1d)):
        return built_site(culprit.layer), "convolution" if isinstance(culprit.layer, nn.Conv1d) else "recurrence"
    if culprit.name in _RESHAPES:
        return culprit.site, "reshape"
    if culprit.name not in (*_ATTENTIONS, *_PRODUCTS, *_SOFTMAXES):
        return None
    statement = source.statement_at(culprit.site)
    if not statement:
        return None, "attention"
    nearby = search.nearby_statements()
    if culprit.name in _ATTENTIONS:
        masks = [each for each in culprit.shapes[3:] if each[-2:] == (length, length)]
        return (search.only(search.matching(nearby, _TRIANGLES)) if masks else None) or culprit.site, "attention"
    if culprit.name == "softmax" and not culprit.result.nan_to_num(0.0).sum(-1).le(1.05).all():
        return culprit.site, "attention"  # It runs over the queries.
    own = statement.siblings
    fill, softmax = (search.only(search.matching(own, test)) for test in (_FILLS, search.calls(*_SOFTMAXES)))
    unusual = search.only(search.matching(nearby, _is_unusual_triangle)) if fill else None
    return unusual or fill or softmax or culprit.site, "attention"


def _is_unusual_triangle(node: ast.AST) -> bool:
    """A causal mask is `tril()` of what is seen, or `triu(1)` of what is hidden."""
    if not isinstance(node, ast.Call) or search.called_name(node) not in ("tril", "triu"):
        return False
    offsets = [ast.unparse(each) for each in (*node.args, *(one.value for one in node.keywords))]
    offset = next((each for each in offsets if each.lstrip("-").isdecimal()), "0")
    return offset != {"tril": "0", "triu": "1"}[search.called_name(node)]
