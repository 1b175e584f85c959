"""Replaces a formula with the function of torch that computes it stably."""

import ast
from collections.abc import Sequence

from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.operations import literal
from firstfault_engine.analysis.operator_table import ARITHMETIC, CASTS
from firstfault_engine.fixes.rewriting.proof import cut_out
from firstfault_engine.fixes.rewriting.rewrite import Piece, Rewrite
from firstfault_engine.fixes.rewriting.unavailable import require
from firstfault_engine.model.findings import Fix, InputRole
from firstfault_rules.lint._stability.steps import MOVES, Step, step_of

TITLE = "Use the stable form"
_SPREAD_OUT = "the formula is spread over functions or branches, or has a cast or a view between its steps"


class Formula:
    """The steps that one call replaces, gathered from the outermost inwards."""

    def __init__(self, outer: Step) -> None:
        require(not outer.operation.in_place and "out" not in outer.operation.keywords, "it works in place")
        self.outer = outer
        self.def_use = outer.def_use
        self.rewrite = Rewrite(self.def_use, outer.node)
        self._statement = self.def_use.module.statement_of(outer.node)
        self._names: list[ast.Name] = []  # the variables that hold its steps
        self._steps = [outer]

    def inner(self, node: ast.expr, *names: str) -> Step:
        """Returns the step that is this operand, or that its variable was given."""
        while isinstance(node, ast.Name):
            values = self.def_use.values(node)
            require(
                len(values) == 1 and isinstance(values[0], ast.expr) and bool(self.def_use.bindings(node)), _SPREAD_OUT
            )
            assert isinstance(values[0], ast.expr)
            self._names.append(node)
            node = values[0]
        step = require(step_of(self.def_use, node), _SPREAD_OUT)
        require(step.name in names and not step.operation.is_layer, _SPREAD_OUT)
        require(not step.operation.in_place and "out" not in step.operation.keywords, "it works in place")
        self._steps.append(step)
        return step

    def beside_one(self, node: ast.expr) -> ast.expr:
        """Returns the y of `1 + y`."""
        total = self.inner(node, "add")
        others = [arg for arg in total.args if literal(arg) != 1]
        require(len(others) == 1 and len(total.args) == 2 and not total.operation.keywords, "it has further terms")
        return others[0]

    def axes(self, reduction: Step) -> str:
        """Returns the `dim` and `keepdim` of a sum, as further arguments."""
        operation = reduction.operation
        require(operation.keywords.keys() <= {"dim", "axis", "keepdim", "keepdims"}, "the sum has other options")
        given = {"dim": operation.argument(1, "dim", "axis"), "keepdim": operation.argument(2, "keepdim", "keepdims")}
        return "".join(f", {name}={self.text(node)}" for name, node in given.items() if node)

    def text(self, node: ast.expr) -> str:
        """Returns an operand as it is written in the place of the whole formula."""
        def_use = self.def_use
        if def_use.module.statement_of(node) is not self._statement:
            require(def_use.is_unchanged(node, self._statement), "its input changes between the steps")
            calls = (def_use.name_of(part) for part in ast.walk(node) if isinstance(part, ast.Call))
            require(all(name in MOVES | CASTS | ARITHMETIC for name in calls), "its input would be computed twice")
        # The stable functions keep their input and their result for the backward pass.
        names = (part for part in ast.walk(node) if isinstance(part, ast.Name))
        uses = (use for name in names for binding in def_use.bindings(name) for use in binding.uses)
        require(
            not any(_is_overwritten(def_use, use) for use in uses if use.lineno >= node.lineno),
            "its input is changed in place",
        )
        return self.rewrite.text(node)

    def negated(self, node: ast.expr) -> str:
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            return self.text(node.operand)
        self.text(node)
        return f"-{self.rewrite.primary(node)}"

    def call(self, function: str, arguments: str) -> str:
        return f"{self.rewrite.names.library(f'torch.{function}')}({arguments})"

    def fix(self, function: str, pieces: Sequence[Piece], source: ast.expr, role: InputRole = "logit") -> Fix:
        """Returns the fix that puts these pieces in the place of the formula, whose input is `source`."""
        def_use, rewrite, outer = self.def_use, self.rewrite, self.outer
        is_kept = function not in ("logsigmoid", "softplus") and outer.name != "sqrt"
        require(
            not (is_kept and any(_is_overwritten(def_use, use) for use in def_use.uses(outer.node))),
            f"the result is changed in place, and the backward pass of {function} needs it",
        )
        rewrite.replace(outer.node, *pieces)
        self._drop_unused()
        while isinstance(source, ast.UnaryOp):
            source = source.operand
        proof = cut_out(rewrite, [step.node for step in self._steps], outer.node, {source: role})
        return Fix(id="stable-form", title=f"Use {function}", safety="safe", edits=rewrite.edits(), proof=proof)

    def _drop_unused(self) -> None:
        """Removes the variables that only held steps of the formula."""
        module = self.def_use.module
        gone: set[ast.AST] = {self._statement}
        for name in self._names if module.function_of(self._statement) else ():  # another file may import a global
            [binding] = self.def_use.bindings(name)
            site = module.statement_of(binding.site)
            is_plain = isinstance(site, ast.Assign) and [type(target) for target in site.targets] == [ast.Name]
            is_own = all(use in self._names and module.statement_of(use) in gone for use in binding.uses)
            if is_plain and is_own and site in self.rewrite.lines.block(self._statement):
                self.rewrite.restate(site)
                gone.add(site)


def _is_overwritten(def_use: DefUse, use: ast.expr) -> bool:
    operation = def_use.operation(def_use.consumer(use))
    if operation is None or operation.subject is not use:
        return False
    is_view = operation.name in MOVES - {"clone"} and not operation.in_place
    return operation.in_place or (
        is_view and any(_is_overwritten(def_use, each) for each in def_use.uses(operation.node))
    )
