"""What reaches the first layer that trains is not orders of magnitude too large or too small."""

from __future__ import annotations

import ast
import functools
import math
import sys
from types import FrameType
from typing import Any

from torch import Tensor, nn

from firstfault_probe.crash.frames import Site, calls_of, running_sites
from firstfault_probe.crash.objects import is_of
from firstfault_probe.files import is_users
from firstfault_probe.record import number
from firstfault_probe.training import search, source
from firstfault_probe.training.inputs.loaders import Loaders
from firstfault_probe.training.loop import Loop, Observer
from firstfault_probe.training.readings import plain_tensors

CHECK = "inputs-out-of-scale"
LARGE_INPUT = 100.0  # the largest magnitude; pixels reach 255
LARGE_OUTPUT = 15.0  # the root mean square of the layer's result, which is near 1 where weights and inputs fit
SMALL_INPUT = 0.005  # Pixels that were divided by 255 twice stay below it.
MAX_LAYERS = 4
MAX_VALUES = 2**18  # of a result, which may be as large as a language model's logits

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.RNNBase)
_NORMS = search.calls("layer_norm", "batch_norm", "group_norm", "instance_norm", "rms_norm")
_CONVERSIONS = search.calls("float", "astype", "tensor", "as_tensor", "from_numpy", "FloatTensor", "Tensor")


class Scale(Observer):
    def __init__(self, loop: Loop, loaders: Loaders) -> None:
        super().__init__(loop)
        self.loaders = loaders
        self._is_done = False
        self._measured: list[tuple[str, bool, list[Tensor]]] = []
        self._is_open = False  # no other layer has been called since the last measured one
        self._shapes: list[tuple[int, ...]] = []  # of the model's arguments
        self._sites: list[Site] = []

    def model_called(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._is_done and not self._measured:
            self._sites = running_sites()
            self._shapes = [tuple(each.shape) for each in plain_tensors([args, kwargs])]

    def module_called(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        """A normalisation takes the scale out again, also after an activation or a pooling."""
        if self._is_open and ("Norm" in type(module).__name__ or isinstance(module, _LAYERS)):
            self._is_open = False
            if not isinstance(module, _LAYERS):
                self._measured.pop()

    def module_returned(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if self._is_done or not isinstance(module, _LAYERS) or len(self._measured) >= MAX_LAYERS:
            return
        given, result = plain_tensors(args[:1]), plain_tensors(output)
        if not (given and result and result[0].requires_grad) or given[0].requires_grad:
            return
        inputs = given[0]
        if isinstance(module, nn.RNNBase):  # Its result is bounded, so that of its input weights is taken.
            size = _root_mean_square(inputs) * next(module.parameters()).detach().float().norm(dim=1).mean()
        else:
            size = _root_mean_square(result[0])
        is_raw = any(math.prod(shape) == inputs.numel() for shape in self._shapes)
        self._measured.append((type(module).__name__, is_raw, [inputs.amax().maximum(-inputs.amin()), size]))
        self._is_open = True

    def before_backward(self, roots: list[Tensor]) -> None:
        if not self._is_done:
            self._is_done, self._is_open = True, False
            for layer, is_raw, numbers in self._measured:
                self.loop.readings.ask(numbers, functools.partial(self._judge, layer, is_raw, self.loop.step))
            self._measured = []

    def _judge(self, layer: str, is_raw: bool, step: int, values: list[float]) -> None:
        largest, size = values
        tell = functools.partial(self.findings.tell, CHECK, at=next(reversed(self._sites), None), step=step)
        is_large = LARGE_INPUT <= largest < math.inf and size >= LARGE_OUTPUT
        if not (is_large or (is_raw and 0 < largest < SMALL_INPUT)):
            return
        nearby = search.nearby_statements()
        if search.matching(nearby, _NORMS):  # No hook sees where these come.
            return
        if is_large:
            summary = (
                f"Inputs of over {number(10 ** math.floor(math.log10(largest)))} go into the first {layer} unscaled, "
                f"and its results are about {number(float(f'{size:.1g}'))} in size, where 1 is usual."
            )
            is_pixels = largest <= 255 and (layer != "Linear" or largest == 255)
            tell(summary, origin=self._origin(), is_pixels=is_pixels or None)
        else:
            summary = f"No input of the first {layer} reaches {SMALL_INPUT}, where values of about 1 are usual."
            tell(summary, origin=next(reversed(search.matching(nearby, _divides_by_255)), None), is_small=True)

    def _origin(self) -> Site | None:
        """The line that made the raw values: in the data set, or where the largest such array was assigned."""
        epoch = self.loaders.latest
        dataset, built_at = (epoch.dataset_type, epoch.built_at) if epoch else (object, None)
        for method in ("__getitem__", "__iter__"):
            if body := search.body_of(dataset, method):
                made = search.body_of(dataset, "__init__")
                converted = search.matching(body, _CONVERSIONS) or search.matching(made, _CONVERSIONS)
                return converted[0] if converted else _result_site(body)
        holders = sorted(self._holders(), key=lambda each: -each[0])
        return next((_made_at(statement) for _, statement in holders), None) or _wrapped_tensor_site(built_at)

    def _holders(self) -> list[tuple[float, source.Statement]]:
        """The user's variables whose arrays are shaped like a batch, each with its size and its last assignment."""
        found = []
        widths = {math.prod(shape[1:]) for shape in self._shapes}
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            here = is_users(frame.f_code.co_filename) and source.statement_at((frame.f_code, frame.f_lineno))
            for name, value in calls_of([(frame, 0)])[0].locals.items() if here else ():
                is_array = type(value) is Tensor or is_of(value, "numpy", "ndarray")
                if here and is_array and math.prod(value.shape[1:]) in widths and _may_be_large(value):
                    assigned = [each for each in here.siblings if name in each.bound]
                    assigned = [each for each in assigned if isinstance(each.node, (ast.Assign, ast.AnnAssign))]
                    is_float = "float" in str(value.dtype)
                    if assigned:  # Of two equal arrays, the one that was converted is the later.
                        size = 2 * math.prod(value.shape) + is_float + (type(value) is Tensor) / 2
                        found.append((size, assigned[-1]))
            frame = frame.f_back
        return found


def _root_mean_square(tensor: Tensor) -> Tensor:
    values = tensor.detach().reshape(-1)
    return values[:: len(values) // MAX_VALUES | 1].float().square().mean().sqrt()


def _wrapped_tensor_site(loader: Site | None) -> Site | None:
    """Where the first tensor of a loader's `TensorDataset` was made, in a function that has since returned."""
    for statement in source.statements_beside(loader):
        for call in (each for each in statement.parts if isinstance(each, ast.Call) and each.args):
            if search.called_name(call) == "TensorDataset":
                names = {each.id for each in ast.walk(call.args[0]) if isinstance(each, ast.Name)}
                earlier = [each for each in statement.siblings if each.node.lineno < statement.node.lineno]
                return next((_made_at(each) for each in reversed(earlier) if names & set(each.bound)), statement.site)
    return None


def _divides_by_255(node: ast.AST) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div) and ast.unparse(node.right) in ("255", "255.0")


def _may_be_large(array: Any) -> bool:
    """An array on a device is not read."""
    if type(array) is Tensor:
        return not array.is_cpu or (bool(plain_tensors(array)) and _is_large(array.detach()[:1024]))
    return array.dtype.kind in "fiu" and array.ndim > 0 and array.size > 0 and _is_large(array[:1024])


def _is_large(array: Any) -> bool:
    return bool(max(float(array.max()), -float(array.min())) >= LARGE_INPUT)


def _made_at(statement: source.Statement) -> Site:
    """An array that a function of the user's returns was made there."""
    value = getattr(statement.node, "value", statement.node)
    body = [each for each in search.called_from([statement], 1) if each.function == search.called_name(value)]
    return _result_site(body) or statement.site


def _result_site(body: list[source.Statement]) -> Site | None:
    returns = [each.site for each in body if isinstance(each.node, ast.Return)]
    return search.only(returns + search.matching(body, lambda node: isinstance(node, ast.Yield)))
