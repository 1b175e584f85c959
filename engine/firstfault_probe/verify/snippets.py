"""A few statements cut out of a file, made runnable by generating whatever they read."""

from __future__ import annotations

import ast
import builtins
from typing import Any, NamedTuple

import torch
from torch import Tensor

from firstfault_probe.tensors import tensors_in

SCALED_ROLES = ("query", "key", "activation", "logit")
ORDINARY_ROLES = ("value", "bias", "weight")
CONSTANTS = {"scale": 0.5, "eps": 1e-5, "rate": 0.0, "flag": False}
BUILTINS = ("abs", "bool", "float", "int", "isinstance", "len", "list", "max", "min", "pow", "range", "tuple", "zip")


class Setting(NamedTuple):
    """The shapes of the generated tensors. All axes have one length, so any transpose, einsum or broadcast fits."""

    axes: int
    length: int
    gain: float = 1.0
    mask_axes: int | None = None  # where masks and biases have fewer than the tensors


class Snippet:
    def __init__(self, proof: dict[str, Any], which: str) -> None:
        self._roles: dict[str, str] = proof["inputs"]
        self.takes_logits = "logit" in self._roles.values()
        # A plain name may be assigned to as well, so it keeps its name.
        self._names = {text: text if text.isidentifier() else f"input_{i}" for i, text in enumerate(self._roles)}
        tree = ast.parse(f"{proof[which]}\n__result__ = {proof['result']}")
        # `.T` reverses all axes, and is meant only for a matrix.
        takes_matrices = any(isinstance(node, ast.Attribute) and node.attr == "T" for node in ast.walk(tree))
        self.axes: int | None = 2 if takes_matrices else proof.get("axes")
        self._code = compile(ast.fix_missing_locations(_Inputs(self._names).visit(tree)), f"<{which}>", "exec")
        self._imported: dict[str, Any] = {"torch": torch}
        exec("\n".join(proof["imports"]), self._imported)

    def run(self, setting: Setting, dtype: torch.dtype, autocast: bool = False) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)
        names = {self._names[text]: _generate(role, setting, dtype, generator) for text, role in self._roles.items()}
        allowed = {name: getattr(builtins, name) for name in (*BUILTINS, "__import__")}
        names = {**self._imported, **names, "__builtins__": allowed}
        with torch.no_grad(), torch.autocast("cpu", dtype=torch.float16 if autocast else None, enabled=autocast):
            exec(self._code, names)
        return tensors_in(names["__result__"])


class _Inputs(ast.NodeTransformer):
    def __init__(self, names: dict[str, str]) -> None:
        self._names = names

    def visit(self, node: ast.AST) -> Any:
        name = self._names.get(ast.unparse(node)) if isinstance(node, ast.expr) else None
        return ast.Name(name, getattr(node, "ctx", ast.Load())) if name else self.generic_visit(node)


def _generate(role: str, setting: Setting, dtype: torch.dtype, generator: torch.Generator) -> Any:
    shape = (setting.length,) * setting.axes
    if role in ("mask", "bias"):
        shape = shape[: setting.mask_axes]
    if role in SCALED_ROLES + ORDINARY_ROLES:
        values = torch.randn(shape, generator=generator) * (setting.gain if role in SCALED_ROLES else 1.0)
        return values.half().to(dtype)  # The same values in every precision, so only the computation differs.
    if role == "mask":
        mask = torch.rand(shape, generator=generator) < 0.5
        mask[..., 0], mask[..., 1] = True, False  # No row is wholly masked, whichever value masks.
        return mask
    others = {"size": setting.length, "dtype": dtype, "softmax": torch.nn.Softmax(-1), "dropout": torch.nn.Dropout(0.0)}
    return {**CONSTANTS, **others}[role]
