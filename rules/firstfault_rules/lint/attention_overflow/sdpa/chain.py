"""Reads attention as one unbranched chain of steps, from the product of q and k to the product with v."""

import ast
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from firstfault_engine.analysis.def_use.bindings import Binding, Node
from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.helpers import helper_of
from firstfault_engine.analysis.def_use.kinds import kind_of
from firstfault_engine.analysis.def_use.operations import Operation, literal
from firstfault_engine.analysis.def_use.products import Product, product_at
from firstfault_engine.analysis.module import last_name
from firstfault_engine.analysis.operator_table import ARITHMETIC, PRODUCTS, TRANSPOSES, VIEWS
from firstfault_engine.fixes.rewriting.unavailable import FixUnavailable, require
from firstfault_rules.lint._attention.score_flow import is_peak

StepKind = Literal["scale", "bias", "fill", "transpose", "softmax", "dropout", "cast", "shift", "reshape"]

_ONLY_AFTER_SOFTMAX = {"dropout"}
_ONLY_BEFORE_SOFTMAX = {"scale", "bias", "fill", "shift", "softmax", "reshape"}
_ALLOWED_UNDER_CONDITION = {"scale", "bias", "fill", "dropout", "cast", "reshape", "softmax"}


class Condition(NamedTuple):
    statement: ast.If
    holds: bool


@dataclass(eq=False)
class Step:
    kind: StepKind
    operation: Operation
    statement: ast.stmt
    conditions: tuple[Condition, ...]
    operand: ast.expr | None = None  # the factor, the bias or the mask
    is_inverse: bool = False  # it divides, it subtracts, or its mask is True where a key is kept
    fill: ast.expr | None = None

    @property
    def is_indexed(self) -> bool:
        """Whether it is `scores[index] = fill`, and its operand is that index."""
        return self.operation.name == "setitem"


@dataclass
class Chain:
    product: Product
    steps: list[Step] = field(default_factory=list)
    statements: list[ast.stmt] = field(default_factory=list)  # those that hold nothing but steps
    branches: list[ast.If] = field(default_factory=list)  # those that hold such statements, inner ones first
    bindings: set[Binding] = field(default_factory=set)  # of the scores and the weights
    links: set[ast.expr] = field(default_factory=set)  # the uses of those bindings by the steps
    dropped: list[ast.expr] = field(default_factory=list)  # arguments that have no place in the rewrite

    def of_kind(self, *kinds: StepKind) -> list[Step]:
        return [step for step in self.steps if step.kind in kinds]


class Ending(NamedTuple):
    product: Product
    weights: ast.expr
    value: ast.expr


def read_chain(def_use: DefUse, product: Product, block: list[ast.stmt]) -> tuple[Chain, Ending]:
    """Returns the chain that starts at a product, and its ending.

    Raises FixUnavailable at anything that scaled_dot_product_attention has no argument for.
    """
    reader = _Reader(def_use, Chain(product))
    first = def_use.module.statement_of(product.node)
    reader.read_product(product, first)
    reader.climb(product.node, first, ())
    for statement in block[block.index(first) + 1 :]:
        if reader.ending:
            break
        reader.read(statement, ())
    return reader.chain, require(reader.ending, "the weights are not multiplied by values in the same block")


def stacked_layers(def_use: DefUse, call: Operation) -> list[ast.expr]:
    """Returns the parts of `nn.Sequential(nn.Softmax(dim=-1), nn.Dropout(p))`, if that is what is called."""
    return [part for layer in call.layers if def_use.name_of(layer) == "Sequential" for part in layer.args]


def reads_only_form(def_use: DefUse, use: ast.expr) -> bool:
    """Whether this use of a tensor looks at its shape, dtype or device, and not at its values."""
    operation = def_use.operation(def_use.consumer(use))
    if operation is None:
        helper = helper_of(def_use, def_use.consumer(use))
        passed = [parameter for parameter, value in helper.arguments().items() if value is use] if helper else []
        reads = (
            (helper.def_use.name_of(helper.def_use.consumer(inner)) for inner in passed[0].uses)
            if helper and passed
            else [""]
        )
        return all(read in ("dtype", "device") for read in reads)
    if use is not operation.subject:
        return operation.name in ("type_as", "to")
    name = operation.name
    return name in ("shape", "size", "dtype", "device") or name.endswith("_like") or name.startswith("new_")


def _in_words(operation: Operation) -> str:
    if isinstance(operation.node, ast.Call):
        return f"`{last_name(operation.node.func)}`"
    return "indexing" if operation.name == "getitem" else f"`{operation.name}`"


class _Reader:
    def __init__(self, def_use: DefUse, chain: Chain) -> None:
        self.def_use = def_use
        self.chain = chain
        self.ending: Ending | None = None
        self._current: frozenset[Binding] = frozenset()
        self._is_weights = False  # the softmax has been taken

    def read_product(self, product: Product, statement: ast.stmt) -> None:
        """Reads the scale and the bias that a baddbmm holds."""
        operation = product.operation
        is_plain_linear = operation.name == "linear" and product.addend is None
        require(
            operation.name in PRODUCTS or is_plain_linear,
            f"the scores come from {operation.name}, and not from a plain matrix product",
        )
        require("out" not in operation.keywords and not operation.in_place, "the scores are written into a buffer")
        if product.addend is None:
            return
        if alpha := operation.keywords.get("alpha"):
            self.chain.steps.append(Step("scale", operation, statement, (), alpha))
        beta = operation.keywords.get("beta")
        if beta is None or literal(beta) == 1:
            self.chain.steps.append(Step("bias", operation, statement, (), product.addend))
        else:
            require(literal(beta) == 0, "what is added to the product is scaled by `beta`")
            self.chain.dropped.append(product.addend)

    def read(self, statement: ast.stmt, conditions: tuple[Condition, ...]) -> None:
        uses = [use for use in self._uses_in(statement) if not reads_only_form(self.def_use, use)]
        if not uses or isinstance(statement, ast.Delete):
            return
        if isinstance(statement, ast.If):
            self._read_branches(statement, conditions)
            return
        require(not hasattr(statement, "body"), "the scores or the weights are used inside a loop or another block")
        first = next((use for use in uses if not self._is_in_peak(use)), uses[0])
        require(self.def_use.bindings(first) == self._current, "an earlier value of the scores is used again")
        self.chain.links.add(first)
        self.climb(first, statement, conditions)

    def climb(self, start: ast.expr, statement: ast.stmt, conditions: tuple[Condition, ...]) -> None:
        """Takes the steps that one statement applies to `start`."""
        node: Node = start
        is_in_place = True
        while isinstance(node, ast.expr) and (operation := self.def_use.operation(self.def_use.consumer(node))):
            if product := product_at(self.def_use, operation.node):
                self._end(product, node, conditions)
                return
            self._take(operation, node, statement, conditions)
            is_in_place &= operation.in_place
            node = operation.node
            if operation.name == "setitem":
                break
        is_sole_name = isinstance(statement, ast.Assign) and [type(target) for target in statement.targets] == [
            ast.Name
        ]
        is_stored = is_sole_name or isinstance(statement, ast.AnnAssign) or is_in_place
        is_whole = node in (statement, getattr(statement, "value", None), *getattr(statement, "targets", []))
        bindings = self.def_use.scope(statement).of_value.get(node, [])
        require(is_stored and is_whole and len(bindings) == 1, "the scores or the weights are also used elsewhere")
        self._current = frozenset(bindings)
        self.chain.bindings.update(bindings)
        self.chain.statements.append(statement)

    def _read_branches(self, statement: ast.If, conditions: tuple[Condition, ...]) -> None:
        before, after = self._current, frozenset[Binding]()
        was_weights, outcomes = self._is_weights, set()
        for body, holds in ((statement.body, True), (statement.orelse, False)):
            self._current, self._is_weights = before, was_weights
            for inner in body:
                self.read(inner, (*conditions, Condition(statement, holds)))
            if not (body and isinstance(body[-1], ast.Raise | ast.Return)):
                after |= self._current
            outcomes.add(self._is_weights)
        require(len(outcomes) == 1, "the softmax is taken only in one branch")
        self._current = after
        self.chain.branches.append(statement)

    def _end(self, product: Product, weights: ast.expr, conditions: tuple[Condition, ...]) -> None:
        require(
            self._is_weights and not conditions,
            "the scores enter another product before the softmax, or in only one branch",
        )
        require(
            product.addend is None and "out" not in product.operation.keywords,
            "the product with the values also adds to a tensor, or writes into one",
        )
        self.ending = Ending(product, weights, product.right if weights is product.left else product.left)

    def _take(
        self, operation: Operation, use: ast.expr, statement: ast.stmt, conditions: tuple[Condition, ...]
    ) -> None:
        if operation.name in ("contiguous", "clone", "identity") and use is operation.subject:
            return
        step = Step("cast", operation, statement, conditions)
        self._classify(step, use)
        require(
            step.kind not in (_ONLY_BEFORE_SOFTMAX if self._is_weights else _ONLY_AFTER_SOFTMAX),
            "the weights are changed after the softmax" if self._is_weights else "dropout comes before the softmax",
        )
        require(
            not conditions or step.kind in _ALLOWED_UNDER_CONDITION,
            "the scores are transposed or shifted in only one branch",
        )
        self.chain.steps.append(step)
        self._is_weights |= step.kind == "softmax"
        if step.kind == "softmax" and (stacks := stacked_layers(self.def_use, operation)):
            require(
                len(operation.layers) == 1 and len(stacks) == 2,
                "the softmax is in a Sequential with more than one dropout layer after it",
            )
            self.chain.steps.append(Step("dropout", operation, statement, conditions))

    def _classify(self, step: Step, use: ast.expr) -> None:
        operation = step.operation
        name, is_subject = operation.name, use is operation.subject
        others = [arg for arg in [*operation.args, *operation.keywords.values()] if arg is not use]
        require(is_subject or not operation.in_place, "the scores are written into another tensor")
        if name in ("mul", "add") or (name in ("div", "sub") and is_subject):
            require(len(others) == 1, f"{name} is given further arguments")
            step.operand, step.is_inverse = others[0], name in ("div", "sub")
            step.kind = "scale" if name in ("mul", "div") else "bias"
            if name == "sub" and is_peak(self.def_use, others[0]):
                step.kind = "shift"
                self.chain.dropped.append(others[0])
            require(
                step.kind != "bias" or not self._may_be_number(others[0]),
                "what is added to the scores may be a plain number, which is no mask",
            )
        elif name == "masked_fill" and is_subject:
            step.kind, step.operand, step.fill = "fill", operation.argument(1, "mask"), operation.argument(2, "value")
        elif name == "setitem":
            is_plain = isinstance(use, ast.Name) and len(getattr(step.statement, "targets", [])) == 1
            require(
                is_plain and not self._uses_in(operation.args[1]),
                "the scores are filled at an index that depends on them, or through a view",
            )
            step.kind, step.operand, step.fill = "fill", operation.args[1], operation.args[2]
        elif name == "where" and len(operation.args) == 3:
            condition, kept, fill = operation.args
            if operation.is_method:
                kept, condition = condition, kept
            require(use is not condition, "the scores are the condition of a `where`")
            step.kind, step.operand, step.is_inverse = "fill", condition, use is kept
            step.fill = fill if use is kept else kept
        elif name in ("softmax", "dropout") and is_subject:
            step.kind = "softmax" if name == "softmax" else "dropout"
        elif name in ("view", "reshape") and is_subject and not operation.keywords:
            step.kind = "reshape"
        elif name in TRANSPOSES | {"squeeze", "unsqueeze"} and is_subject:
            step.kind = "transpose"
        elif name in ("float", "to", "type", "type_as") and is_subject:
            is_fixed = any("16" in (found := ast.unparse(arg)) or "half" in found.lower() for arg in others)
            require(not is_fixed, "the weights are rounded to 16 bits in every run")
        else:
            require(
                is_subject or operation.name in PRODUCTS | ARITHMETIC,
                "the scores or the weights are also used elsewhere",
            )
            raise FixUnavailable(f"the {'weights' if self._is_weights else 'scores'} go through {_in_words(operation)}")
        if step.kind in ("cast", "softmax"):
            self.chain.dropped += others
        self.chain.dropped += [step.fill] if step.fill else []

    def _may_be_number(self, term: ast.expr) -> bool:
        """Whether it may be a number, such as the 0 that stands for no bias."""
        def_use = self.def_use
        values = [term, *filter(None, def_use.origins(term))]
        for call in [value for value in values if isinstance(value, ast.Call)]:
            if helper := helper_of(def_use, call):
                results = (node.value for node in ast.walk(helper.function) if isinstance(node, ast.Return))
                if any(literal(o) is not None for each in results if each for o in helper.def_use.origins(each)):
                    return True
            elif def_use.name_of(call) in ("get", "pop", "builtins.getattr") and len(call.args) > 1:
                values.append(call.args[-1])
        is_eps = last_name(term).endswith(("eps", "epsilon"))
        return is_eps or any(kind_of(def_use, value) for value in values) or bool(def_use.numbers(term))

    def _is_in_peak(self, use: ast.expr) -> bool:
        return self.def_use.name_of(self.def_use.consumer(use)) in ("amax", "max", *(VIEWS - TRANSPOSES))

    def _uses_in(self, code: ast.AST) -> list[ast.Name]:
        names = (node for node in ast.walk(code) if isinstance(node, ast.Name))
        return [name for name in names if not self.chain.bindings.isdisjoint(self.def_use.bindings(name))]
