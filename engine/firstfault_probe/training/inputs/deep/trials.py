"""Runs a batch, and changed forms of it, on a copy of the model."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map

from firstfault_probe.training.inputs.deep.copies import Copy
from firstfault_probe.training.inputs.deep.guard import Unrepeatable
from firstfault_probe.training.inputs.deep.tracing import Operation, Trace, changes, spreading
from firstfault_probe.training.readings import plain_tensors


class Trial:
    """A batch, and the output that a copy of the model gives for it."""

    def __init__(self, copy: Copy, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.copy, self.args, self.kwargs = copy, args, kwargs
        self._running: list[nn.Module] = []
        self._projected: list[Tensor] = []
        self.sequences: list[Tensor] = []  # what the last run gave its first layer that takes axis 0 for time
        for module in copy.model.modules():
            module.register_forward_pre_hook(self._on_call)
            module.register_forward_hook(self._on_return)
        self.output = self.run(args, kwargs, None)
        if changes(self.output, self.run(args, kwargs, None)).any():  # It keeps a state, or has its own generator.
            raise Unrepeatable

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], mode: Trace | None) -> Tensor:
        """The model's first result that is not a loss, or else that of its last linear layer."""
        self._projected, self.sequences = [], []
        results = [each for each in plain_tensors(self.copy.run(args, kwargs, mode)) if each.is_floating_point()]
        for each in (*results, *self._projected):
            if each.numel() > 1:
                return each
        raise Unrepeatable

    def varying(self, inputs: Tensor, change: Callable[[Tensor], Tensor]) -> Callable[[Trace | None], Tensor]:
        """Returns a run with this one argument changed."""
        args, kwargs = tree_map(
            lambda each: change(each.detach()) if each is inputs else each, (self.args, self.kwargs)
        )
        return functools.partial(self.run, args, kwargs)

    def spreading(self, run: Callable[[Trace | None], Tensor], is_confined: Any) -> list[Operation]:
        first, second = Trace(self._running), Trace(self._running)
        last = first.maker_of(self.run(self.args, self.kwargs, first))
        run(second)
        return [] if last is None else spreading(first, second, last, is_confined)

    def _on_call(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        self._running.append(module)
        if not self.sequences and vars(module).get("batch_first") is False:
            self.sequences = [each.clone() for each in plain_tensors(args[:1]) if each.dim() == 3]

    def _on_return(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        self._running.pop()
        if isinstance(module, nn.Linear):
            self._projected = [output]
