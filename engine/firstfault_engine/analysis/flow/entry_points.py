"""Chooses where the interpreter starts.

A script starts at its own statements and at the functions that nothing in it calls. In a library, following everything
would cost too much and show little, so only the definitions that may bring in fp16 are followed.
"""

import ast
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from firstfault_engine.analysis.flow.core.recording import EntryPoint
from firstfault_engine.analysis.flow.core.state import INFRASTRUCTURE_CHARACTERS
from firstfault_engine.analysis.flow.interpreter import Definitions
from firstfault_engine.analysis.flow.names import makers
from firstfault_engine.analysis.layout import is_demonstration
from firstfault_engine.analysis.module import FunctionNode, Module, statements
from firstfault_engine.analysis.workspace import Workspace

MAX_CALLERS = 8  # followed for one helper that no entry point reaches
_MAX_CALLER_DEPTH = 3

_MARKS = (
    "float16", ".half", "HalfTensor", "autocast", '"fp16"', "'fp16'", '"bf16', "fp16=", "bf16=", "_fp16(", "DTYPE",
    "precision=", ".backward(", "deepspeed.init", "Accelerator(", "Trainer(", "Fabric(", "LightningCLI(",
    "_argparse_args(", "amp.initialize", "wrap_fp16_model(", "DataParallel(", "DDP(", "FSDP(", "Runner.from_cfg(",
)  # fmt: skip
_EVALUATES = re.compile(r"eval|export|infer|predict|hubconf")
# Comments, examples, imports, comparisons, and an autocast that is switched off.
_INERT_LINE = re.compile(
    r"^\s*(?:#|>>>|\.\.\. |import |from )|`|enabled=False|^(?!\s*(?:with|for) ).*(?:[=!]=| in | is )[^=]{0,80}:\s*$"
)


def may_bring_fp16(text: str) -> bool:
    return next(_marks(text), None) is not None


def names_16_bits(text: str) -> bool:
    return next(_marks(text, ("float16", ".half")), None) is not None


def entry_points(module: Module, is_script: bool) -> list[Definitions]:
    """Returns the file's entry points in the order to follow them: callers before what they may call."""
    is_hot = partial(_holds_any, _hot_lines(module))
    has_torch = is_script and ("import torch" in module.text or "from torch" in module.text)
    found: list[tuple[bool, Definitions]] = []
    for node in statements(module.tree.body, into_definitions=False):
        if isinstance(node, FunctionNode):
            if is_hot(node) or (has_torch and not module.calls(node.name)):
                found.append((module.text.count(f"{node.name}(") > 1, [node]))
        elif isinstance(node, ast.ClassDef) and (is_hot(node) or (has_torch and not node.bases)):
            source = module.source(node)
            methods = [member for member in node.body if isinstance(member, FunctionNode)]
            are_all_hot = (has_torch and not node.bases) or any(m.name == "__init__" and is_hot(m) for m in methods)
            for method in methods:
                is_mentioned = method.name == "__init__" or re.search(rf"self\.{method.name}\b", source) is not None
                if is_hot(method) or (are_all_hot and not is_mentioned):
                    found.append((is_mentioned, [node, method]))
    own = (node for node in module.tree.body if not isinstance(node, FunctionNode | ast.ClassDef))
    starts: list[Definitions] = [[]] if is_script or any(map(is_hot, own)) else []
    return starts + [definitions for _, definitions in sorted(found, key=lambda entry: entry[0])]


def names_that_may_bring_fp16(module: Module) -> set[str]:
    """Returns a file's global names through which 16 bits may reach the files that import them.

    The classes of a large file do not count: it is the base of a library's models, and is not followed from them.
    """
    lines, is_large = _hot_lines(module), len(module.text) > INFRASTRUCTURE_CHARACTERS
    return {
        name
        for name, nodes in makers(module).items()
        for node in nodes
        if _holds_any(lines, node) and name not in module.imports and not (is_large and isinstance(node, ast.ClassDef))
    }


def callers_of(module: Module, function: FunctionNode, depth: int = _MAX_CALLER_DEPTH) -> list[FunctionNode]:
    """Returns the outermost functions of this file through which a function is called, or else itself."""
    if outer := module.function_of(function):
        return callers_of(module, outer, depth)
    if function.name in ("forward", "__call__", "__init__") or depth == 0:
        return [function]
    is_method = isinstance(module.parent(function), ast.ClassDef)
    calls = (call for call in module.calls(function.name) if isinstance(call.func, ast.Attribute) == is_method)
    direct = dict.fromkeys(caller for call in calls if (caller := module.function_of(call)) and caller is not function)
    outermost = (top for caller in list(direct)[:MAX_CALLERS] for top in callers_of(module, caller, depth - 1))
    return list(dict.fromkeys(outermost))[:MAX_CALLERS] or _indirect_callers(module, function) or [function]


def _indirect_callers(module: Module, function: FunctionNode) -> list[FunctionNode]:
    """Returns the functions that may call this one without naming it in a call.

    A private method that is only handed around, as in `self.attend = self._attend`, is run by `forward`.
    """
    owner = module.parent(function)
    if not isinstance(owner, ast.ClassDef) or not function.name.startswith("_"):
        return []
    forwards = [member for member in owner.body if isinstance(member, FunctionNode) and member.name == "forward"]
    return forwards if f".{function.name}" in module.source(owner) else []


def only_demonstrates(workspace: Workspace, entry: EntryPoint, path: Path) -> bool:
    """Whether a run shows just one way to use a file.

    So do a test, an example, the end of a package's own module, and a script that only evaluates a package's models.
    """
    if entry.path == path:
        return entry.line == 0 and workspace.module_in(path.parent, "__init__") is not None
    if _EVALUATES.match(entry.path.stem) and workspace.module_in(path.parent, "__init__"):
        return True
    return is_demonstration(entry.path, workspace.project) and not is_demonstration(path, workspace.project)


def definitions_at(module: Module, line: int) -> Definitions | None:
    """Returns the function or method that is defined at a line; for line 0, the file itself."""
    if line == 0:
        return []
    top = module.tree.body[bisect_right(module.tree.body, line, key=lambda node: node.lineno) - 1 :][:1]
    for outer in top:  # nearly always, which spares a walk through the whole class
        if isinstance(outer, FunctionNode) and outer.lineno == line:
            return [outer]
        for member in outer.body if isinstance(outer, ast.ClassDef) else ():
            if isinstance(outer, ast.ClassDef) and isinstance(member, FunctionNode) and member.lineno == line:
                return [outer, member]
    owners = {id(member): node for node in statements(top) if isinstance(node, ast.ClassDef) for member in node.body}
    for node in statements(top):
        if isinstance(node, FunctionNode) and node.lineno == line:
            return [owners[id(node)], node] if id(node) in owners else [node]
    return None


def _marks(text: str, marks: Sequence[str] = _MARKS) -> Iterator[int]:
    for mark in marks:
        position = text.find(mark)
        while position >= 0:
            start = max(text.rfind("\n", max(0, position - 200), position) + 1, position - 200)
            line = text[start : position + 200].partition("\n")[0]
            if not _INERT_LINE.search(line):
                yield position
            position = text.find(mark, position + 1)


def _hot_lines(module: Module) -> list[int]:
    """The lines that may bring in fp16, themselves or through a constant or function of this file."""
    lines = sorted({bisect_right(module.line_starts, position) for position in _marks(module.text)})
    names = {
        name
        for name, nodes in makers(module).items()
        if any(
            isinstance(node, FunctionNode | ast.Assign | ast.AnnAssign) and _holds_any(lines, node) for node in nodes
        )
    }
    if not names:
        return lines
    uses = (match.start() for match in re.finditer(r"[^\W\d]\w*", module.text) if match[0] in names)
    return sorted({*lines, *(bisect_right(module.line_starts, position) for position in uses)})


def _holds_any(lines: Sequence[int], node: ast.stmt) -> bool:
    first = min([node.lineno, *(decorator.lineno for decorator in getattr(node, "decorator_list", ()))])
    index = bisect_right(lines, first - 1)
    return index < len(lines) and lines[index] <= (node.end_lineno or first)
