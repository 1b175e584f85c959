"""Follows a test that tells fp16 from bf16, for values that can be either. Only the arm of fp16 is run."""

import ast
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from firstfault_engine.analysis.flow.core.state import State
from firstfault_engine.analysis.flow.core.values import DType, Tensor, join
from firstfault_engine.analysis.precision import Origin, bf16_origin


@contextmanager
def only_fp16(state: State, arm_of_bf16: Sequence[ast.AST]) -> Iterator[None]:
    """Takes bf16 from the function's variables for a block, and gives it back to those that bf16's arm leaves alone."""
    names = state.frame.scope.names
    either = {
        name: (value, value._replace(origin=_without_bf16(value.origin)), bf16)
        for name, value in names.items()
        if isinstance(value, Tensor | DType) and value.dtype == "fp16" and (bf16 := bf16_origin("fp16", value.origin))
    }
    for name, (_, narrowed, _) in either.items():
        state.write(names, name, narrowed)
    yield
    parts = (part for node in arm_of_bf16 for part in ast.walk(node))
    assigned = {part.id for part in parts if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)}
    for name, (value, narrowed, bf16) in either.items():
        if name not in assigned:
            now = names[name]
            state.write(names, name, value if now is narrowed else join(now, value._replace(dtype="bf16", origin=bf16)))


def _without_bf16(origin: Origin | None) -> Origin | None:
    return origin and origin._replace(or_bf16=None, chosen=_without_bf16(origin.chosen))
