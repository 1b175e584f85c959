"""The parts that the fp32 fixes share: upcasting, and finding the dtype to cast back to."""

import ast
from collections.abc import Sequence

from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.dtypes import dtype_sources
from firstfault_engine.analysis.def_use.kinds import is_upcast, kind_of, sets_dtype
from firstfault_engine.analysis.def_use.operations import Operation, literal
from firstfault_engine.analysis.operator_table import ARITHMETIC, CASTS, VIEWS
from firstfault_engine.fixes.rewriting.portability import need_promote_types, user_of
from firstfault_engine.fixes.rewriting.rewrite import Rewrite
from firstfault_engine.fixes.rewriting.unavailable import FixUnavailable, require

INNER_SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def upcast(rewrite: Rewrite, operands: Sequence[ast.expr], in_line: bool = False) -> str | None:
    """Casts operands of one dtype to at least fp32, and returns what names that. None if they are wide already."""
    def_use = rewrite.def_use
    narrow = [_unscaled(def_use, operand) for operand in operands if not is_wide_already(def_use, operand)]
    if not narrow:
        return None
    dtype = wide_dtype(rewrite, narrow, in_line)
    for operand in narrow:
        cast_to(rewrite, operand, dtype)
    return dtype


def cast_to(rewrite: Rewrite, operand: ast.expr, dtype: str) -> None:
    # A cast that has nothing to do returns its tensor, all of whose later uses a trace then takes for the cast's.
    needs_copy = is_path(operand) and user_of(rewrite.def_use, operand, "trace")
    rewrite.append(operand, f".to({dtype}, copy=True)" if needs_copy else f".to({dtype})")


def wide_dtype(rewrite: Rewrite, operands: Sequence[ast.expr], in_line: bool = False) -> str:
    """Returns code for fp32, or for the operands' own dtype where that is wider. `.float()` would lower float64."""
    def_use, first = rewrite.def_use, operands[0]
    tensors = ((tensor_of(def_use, operand), operand) for operand in operands)
    alike = (tensor for tensor, operand in tensors if dtype_sources(def_use, tensor) == dtype_sources(def_use, operand))
    dtype = at_least_fp32(rewrite, first, f"{split_off(rewrite, next(alike, first), 'hidden')}.dtype")
    statement = rewrite.module.statement_of(first)
    if in_line or hasattr(statement, "body") or runs_conditionally(def_use, first) or reads_own_walrus(def_use, first):
        return dtype
    return rewrite.assign(statement, "acc_dtype", dtype)


def at_least_fp32(rewrite: Rewrite, near: ast.AST, dtype: str) -> str:
    need_promote_types(rewrite.def_use, near)
    return f"{rewrite.names.library('torch.promote_types')}({dtype}, {rewrite.names.library('torch.float32')})"


def _unscaled(def_use: DefUse, operand: ast.expr) -> ast.expr:
    """The tensor itself, ahead of a scaling that would round it once more."""
    while isinstance(operand, ast.BinOp) and def_use.name_of(operand) in ("mul", "div"):
        if kind_of(def_use, operand.right) != "number":
            break
        operand = operand.left
    return operand


def model_of_cast(def_use: DefUse, cast: Operation) -> ast.expr | None:
    """Returns the tensor whose dtype a cast takes: `q` for `.type_as(q)` and for `.to(q.dtype)`."""
    if len(cast.args) != 2 or cast.keywords:
        return None
    if cast.name == "type_as":
        return cast.args[1]
    match [def_use.operation(origin) for origin in def_use.origins(cast.args[1])]:
        case [Operation(name="dtype", args=[model])]:
            return model
    return None


def widen_cast(rewrite: Rewrite, cast: Operation) -> None:
    """Makes a cast to another tensor's dtype stop at fp32."""
    assert isinstance(cast.node, ast.expr)
    given = f"{rewrite.primary(cast.args[1])}.dtype" if cast.name == "type_as" else rewrite.text(cast.args[1])
    rewrite.replace(cast.node, *rewrite.grouped(cast.args[0]), f".to({at_least_fp32(rewrite, cast.node, given)})")


def drop_cast(rewrite: Rewrite, cast: Operation) -> None:
    assert isinstance(cast.node, ast.expr)
    statement = rewrite.module.statement_of(cast.node)
    is_all_it_does = ast.unparse(statement) == f"{ast.unparse(cast.args[0])} = {ast.unparse(cast.node)}"
    # Another cast in the block may be dropped too, and a block cannot be empty.
    values = (getattr(other, "value", None) for other in rewrite.lines.block(statement))
    if is_all_it_does and any(rewrite.def_use.name_of(value) not in CASTS for value in values):
        rewrite.restate(statement)
    else:
        rewrite.replace(cast.node, *rewrite.grouped(cast.args[0]))


def is_cast_at_once(def_use: DefUse, node: ast.expr) -> bool:
    """Whether each use of the value sets its dtype anew."""
    return all(use and value is use.subject and sets_dtype(def_use, use) for value, use in def_use.consumers(node))


def is_wide_already(def_use: DefUse, operand: ast.expr) -> bool:
    origins = def_use.origins(operand, VIEWS | {"mul", "div"})
    return all(is_upcast(def_use, def_use.operation(origin)) for origin in origins)


class NarrowDtype:
    """Says the dtype to cast back to, by a tensor that still has it. Only failing that is it saved in a variable."""

    def __init__(self, rewrite: Rewrite, inputs: list[ast.expr], partners: list[ast.expr]) -> None:
        """`inputs` are what is upcast; `partners` are what the result is then multiplied by."""
        self._rewrite = rewrite
        self._inputs = [tensor_of(rewrite.def_use, node) for node in inputs]
        self._partners = [rewrite.def_use.root(node) for node in partners]
        self._saved: str | None = None

    def at(self, node: ast.AST) -> str:
        tensor = self._tensor_at(node)
        return f"{tensor}.dtype" if tensor else self._saved_dtype()

    def cast_at(self, node: ast.AST) -> str:
        """Returns the method call that casts back.

        `torch.jit.trace` freezes the dtype in `.to()`, but not in `.type_as()`.
        """
        tensor = self._tensor_at(node)
        return f".type_as({tensor})" if tensor else f".to({self._saved_dtype()})"

    def _tensor_at(self, node: ast.AST) -> str | None:
        rewrite, def_use = self._rewrite, self._rewrite.def_use
        statement = rewrite.module.statement_of(node)
        for tensor in [*self._partners, *self._inputs]:
            scopes = [outer for outer in rewrite.module.ancestors(tensor) if isinstance(outer, INNER_SCOPES)]
            is_visible = not scopes or scopes[0] in rewrite.module.ancestors(node)
            is_there = is_visible and not self._may_be_none(tensor, node) and self._is_assigned(tensor, statement)
            if is_path(tensor) and is_there and def_use.is_unchanged(tensor, statement):
                return ast.unparse(tensor)
        tensor = require(next(iter(self._inputs), None), "no tensor in reach has the dtype to cast back to")
        require(
            self._runs_with(rewrite.module.statement_of(tensor), statement) and not runs_conditionally(def_use, tensor),
            "the tensor whose dtype must be restored exists only in a branch",
        )
        return None if is_path(tensor) else split_off(rewrite, tensor, "hidden")

    def _saved_dtype(self) -> str:
        rewrite, tensor = self._rewrite, self._inputs[0]
        if file := user_of(rewrite.def_use, tensor, "trace"):
            raise FixUnavailable(f"tracing, which {file} does, would freeze the dtype to cast back to")
        if self._saved is None:
            self._saved = rewrite.names.fresh("input_dtype", "original_dtype")
            rewrite.prepend(rewrite.module.statement_of(tensor), f"{self._saved} = {ast.unparse(tensor)}.dtype")
        return self._saved

    def _runs_with(self, other: ast.stmt, statement: ast.stmt) -> bool:
        """Whether the other statement is in no branch that this one is outside of."""
        rewrite = self._rewrite
        return not {statement, *rewrite.module.ancestors(statement)}.isdisjoint(rewrite.lines.block(other))

    def _is_assigned(self, tensor: ast.expr, statement: ast.stmt) -> bool:
        """Whether all its names surely have a value, and not only in a branch that may have been skipped."""
        def_use = self._rewrite.def_use
        if self._runs_with(def_use.module.statement_of(tensor), statement):
            return True
        names = (def_use.bindings(name) for name in ast.walk(tensor) if isinstance(name, ast.Name))
        return all(
            any(not isinstance(each.site, ast.stmt) or self._runs_with(each.site, statement) for each in bindings)
            for bindings in names
            if bindings
        )

    def _may_be_none(self, tensor: ast.expr, at: ast.AST) -> bool:
        """Whether it is used under a test of itself, as in `if values is not None:`, which does not cover `at`."""
        module = self._rewrite.module
        branches = set(module.ancestors(tensor)) - set(module.ancestors(at))
        tests = (branch.test for branch in branches if isinstance(branch, ast.If | ast.IfExp))
        return any(ast.unparse(part) == ast.unparse(tensor) for test in tests for part in ast.walk(test))


def split_off(rewrite: Rewrite, node: ast.expr, wish: str) -> str:
    """Returns a name for the expression's value, assigned ahead of its statement unless it has one."""
    if is_path(node):
        return ast.unparse(node)
    if node not in rewrite.named:
        require(
            not runs_conditionally(rewrite.def_use, node),
            "a tensor that needs a variable is computed only under a condition, or in a comprehension",
        )
        require(not reads_own_walrus(rewrite.def_use, node), "an operand is assigned with `:=` in the same statement")
        rewrite.named[node] = name = rewrite.names.fresh(wish, f"{wish}_states")
        rewrite.move(node, name)
    return rewrite.named[node]


def reads_own_walrus(def_use: DefUse, node: ast.expr) -> bool:
    """Whether one of its names is bound by a `:=` of the same statement, so that it cannot be read ahead of that."""
    statement = def_use.module.statement_of(node)
    sites = (each.site for name in ast.walk(node) if isinstance(name, ast.Name) for each in def_use.bindings(name))
    return any(isinstance(site, ast.NamedExpr) and def_use.module.statement_of(site) is statement for site in sites)


def is_path(node: ast.expr) -> bool:
    """Whether it is a name, or attributes and constant items of one, which can be read twice at no cost."""
    while isinstance(node, ast.Attribute) or (isinstance(node, ast.Subscript) and literal(node.slice) is not None):
        node = node.value
    return isinstance(node, ast.Name)


def runs_conditionally(def_use: DefUse, node: ast.expr) -> bool:
    """Whether its statement may run without it, or run it many times."""
    return any(isinstance(outer, (ast.IfExp, ast.BoolOp, *INNER_SCOPES)) for outer in def_use.module.ancestors(node))


def tensor_of(def_use: DefUse, operand: ast.expr) -> ast.expr:
    """Returns the tensor that an operand is a view, an upcast or a multiple of."""
    while (operation := def_use.operation(operand)) and operation.args:
        tensors = [arg for arg in operation.args if kind_of(def_use, arg) is None]
        is_item = operation.name == "getitem" and literal(operation.args[1]) is not None
        whole = def_use.context.precision(operation.args[0]) if is_item else None
        if whole and (whole.dtype == "other" or not whole.is_tensor):
            break  # it may be an item of a dict or a tuple
        if operation.name in VIEWS or (operation.name in CASTS and is_upcast(def_use, operation)):
            operand = operation.args[0]
        # Of two unknown factors or terms, either may be a plain number.
        elif operation.name in ARITHMETIC and (len(tensors) == 1 or (tensors and operation.name in ("sub", "div"))):
            operand = tensors[0]
        else:
            break
    return operand
