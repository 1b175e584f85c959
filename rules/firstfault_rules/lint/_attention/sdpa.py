"""The rewrite to `scaled_dot_product_attention`, offered only where that computes the same thing."""

import ast
from collections.abc import Iterable

from firstfault_engine.source.findings import Fix, Role
from firstfault_rules.lint._attention.arguments import dropout_argument, scale_argument
from firstfault_rules.lint._attention.chain import Chain, Ending, read_chain
from firstfault_rules.lint._attention.layout import Layout, arranged, read_layout, turned
from firstfault_rules.lint._attention.leftovers import drop_deletions, find_dead, other_reads, restate_read
from firstfault_rules.lint._attention.masks import Mask, is_finite_fill, merge_masks, opening_full_rows
from firstfault_rules.lint._attention.sites import Site
from firstfault_rules.lint._rewriting.proof import cut_out
from firstfault_rules.lint._rewriting.rewrite import Rewrite, as_primary
from firstfault_rules.lint._rewriting.upcasting import is_path, runs_conditionally, tensor_of
from firstfault_rules.lint._rewriting.withheld import need, need_torch, offered_as
from firstfault_rules.lint._tracing.bindings import Binding, Node
from firstfault_rules.lint._tracing.kinds import is_double, is_upcast
from firstfault_rules.lint._tracing.operations import ARITHMETIC, CASTS, SHAPE_READS, TRANSPOSES, VIEWS
from firstfault_rules.lint._tracing.tracer import Tracer

SDPA = "scaled_dot_product_attention"
_SHARING = VIEWS - {"clone", "repeat", "repeat_interleave", "pad", "tril", "triu", "gather", "index_select"}
_ANY_STRIDES = SHAPE_READS | {"reshape", "flatten", "contiguous", "rearrange", "layer", "linear", "sum", "mean", "cat"}


@offered_as(f"Use {SDPA}")
def sdpa_fix(site: Site) -> Fix:
    need_torch(site.tracer.context, (2, 0), "it")
    need(site.helper is None, "the product is in another function")
    rewrite = Rewrite(site.tracer, site.product.node)
    block = rewrite.lines.block(rewrite.module.statement_of(site.product.node))
    chain, ending = read_chain(site.tracer, site.product, block)
    layout = read_layout(site.tracer, chain, ending)
    _Writer(rewrite, chain, ending, layout).write()
    roles: dict[ast.expr, Role] = {
        tensor_of(site.tracer, layout.value.node): "value",
        tensor_of(site.tracer, layout.key.node): "key",
        tensor_of(site.tracer, layout.query.node): "query",
    }
    return Fix(
        id="sdpa",
        title=f"Use {SDPA}{_caveat(site.tracer, chain)}",
        safety="unsafe",
        edits=rewrite.edits(),
        proof=cut_out(rewrite, [*chain.statements, *find_dead(site.tracer, chain)[0]], ending.product.node, roles),
    )


def _caveat(tracer: Tracer, chain: Chain) -> str:
    fills = [step.fill for step in chain.of_kind("fill") if step.fill]
    if chain.of_kind("bias") or not all(is_finite_fill(tracer, fill) for fill in fills):
        return " (a row whose keys are all masked with -inf gives zeros, not NaN)"
    return ""


class _Writer:
    def __init__(self, rewrite: Rewrite, chain: Chain, ending: Ending, layout: Layout) -> None:
        self.rewrite, self.chain, self.ending, self.layout = rewrite, chain, ending, layout
        self.tracer = rewrite.tracer
        self.first = rewrite.module.statement_of(chain.product.node)
        self.last = rewrite.module.statement_of(ending.product.node)
        need(not hasattr(self.last, "body"), "the attention is in the head of a block")
        block = rewrite.lines.block(self.first)
        between = block[block.index(self.first) : block.index(self.last)]
        deletions = (statement for statement in between if isinstance(statement, ast.Delete))
        self.postponed = [each for each in deletions if all(isinstance(name, ast.Name) for name in each.targets)]
        self.dead, self.gone = find_dead(self.tracer, chain)

    def write(self) -> None:
        rewrite, chain, layout = self.rewrite, self.chain, self.layout
        self._check_scope()
        query, key = arranged(rewrite, layout.query), arranged(rewrite, layout.key)
        self._restate_reads(query, key)
        mask = self._merge_masks(query, key)
        value = arranged(rewrite, layout.value)
        scale, query, factors = scale_argument(rewrite, chain, query)
        dropout, rates = dropout_argument(rewrite, chain)
        operands = [(layout.query.node, self.first), (layout.key.node, self.first)]
        need(self._are_stable([*operands, *factors, *rates], self.last), "an operand changes before it is needed")

        before = []
        if mask.text and layout.masks != layout.scores:
            in_order = turned(mask.text, layout.masks, layout.scores)
            if mask.may_fill_rows:
                before.append(f"{mask.text} = {in_order}")
            else:
                mask.text = in_order
        if mask.may_fill_rows:
            if not self._may_rebind(query):
                name = rewrite.names.fresh("query", "queries")
                before, query = [*before, f"{name} = {query}"], name
            before += opening_full_rows(rewrite, mask, query)
        tensors, cast_back = self._in_one_dtype([query, key, value], mask)
        options = {"attn_mask": mask.text, "dropout_p": dropout, "scale": scale}
        arguments = [*tensors, *(f"{name}={text}" for name, text in options.items() if text)]
        self._remove_steps(mask)
        self._write_call(before, arguments, self._result_calls() + cast_back)
        rewrite.hand_comments_to(self.last)

    def _check_scope(self) -> None:
        function = self.rewrite.module.function_of(self.first)
        shared = (
            (node for node in ast.walk(function) if isinstance(node, ast.Global | ast.Nonlocal)) if function else ()
        )
        names = {binding.name for binding in self.chain.bindings}
        need(all(names.isdisjoint(declared.names) for declared in shared), "the weights are kept outside the function")
        parts = (node for statement in [*self.chain.statements, self.last] for node in ast.walk(statement))
        need(not any(isinstance(node, ast.NamedExpr) for node in parts), "a step assigns")
        for step in self.chain.of_kind("shift"):
            assert step.operand
            peaks = (found for node in ast.walk(step.operand) if (found := self.tracer.operation(node)))
            peak = need(next((found for found in peaks if found.name in ("amax", "max")), None), "the maximum is kept")
            axis, keepdim = peak.argument(1, "dim"), peak.argument(2, "keepdim", "keepdims")
            is_of_rows = axis and keepdim and (ast.unparse(axis), ast.unparse(keepdim)) == ("-1", "True")
            need(bool(is_of_rows) and self.tracer.name_of(step.operand) not in ARITHMETIC, "the shift is not by row")

    def _restate_reads(self, query: str, key: str) -> None:
        operands = [(self.layout.query.node, self.first), (self.layout.key.node, self.first)]
        for use in other_reads(self.tracer, self.chain, self.gone):
            statement = self.rewrite.module.statement_of(use)
            read = self.tracer.consumer(use)
            is_limit = isinstance(read, ast.expr) and self.tracer.name_of(self.tracer.consumer(read)) == "finfo"
            need(not is_limit, "a bias of fp16's lowest value would not hide a key among larger scores")
            need(
                self._can_repeat_operands() and not self.layout.is_turned and not self._is_reshaped(use),
                "the scores' shape cannot be restated",
            )
            is_later = self.rewrite.module.start(statement) > self.rewrite.module.start(self.last)
            need(self._are_stable(operands, statement) and not (is_later and self.postponed), "q or k is gone by then")
            restate_read(self.rewrite, use, self._plain(query), self._plain(key))

    def _is_reshaped(self, use: ast.Name) -> bool:
        """This use may see the scores between the two reshapes around a mask."""
        places = [self.rewrite.module.end(step.statement) for step in self.chain.of_kind("reshape")]
        reads_shape = self.tracer.name_of(self.tracer.consumer(use)) not in ("dtype", "device")
        return reads_shape and sum(place < self.rewrite.module.start(use) for place in places) % 2 == 1

    def _plain(self, operand: str) -> str:
        """An operand without its scaling, for reading its shape or dtype."""
        node, calls = ast.parse(operand, mode="eval").body, ""
        while isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in TRANSPOSES:
            calls = f".{node.func.attr}({', '.join(map(ast.unparse, [*node.args, *node.keywords]))}){calls}"
            node = node.func.value
        if isinstance(node, ast.BinOp) and self._is_tensor_name(node.left):
            return as_primary(ast.unparse(node.left)) + calls
        return as_primary(operand)

    def _is_tensor_name(self, node: ast.expr) -> bool:
        tensors = (tensor_of(self.tracer, side.node) for side in (self.layout.query, self.layout.key))
        return ast.unparse(node) in map(ast.unparse, tensors)

    def _can_repeat_operands(self) -> bool:
        return all(is_path(tensor_of(self.tracer, side.node)) for side in (self.layout.query, self.layout.key))

    def _merge_masks(self, query: str, key: str) -> Mask:
        steps = self.chain.of_kind("bias", "fill", "scale")
        moved = [(step.operand, step.statement) for step in steps if step.operand]
        may_inline = self._are_stable(moved, self.last)
        mask = merge_masks(self.rewrite, self.chain, self.layout, self._plain(query), self._plain(key), may_inline)
        written = [
            mask.text or "",
            *(line for lines in mask.lines.values() for line in lines),
            *(mask.opening or ())[1:],
        ]
        need(
            self._can_repeat_operands() or not any(f"{self._plain(query)}." in str(text) for text in written),
            "q is computed in line",
        )
        return mask

    def _are_stable(self, moved: Iterable[tuple[ast.expr, ast.stmt]], until: ast.stmt) -> bool:
        """Nothing that these expressions read is changed between their old statements and `until`."""
        module = self.rewrite.module
        scope = self.tracer.scope(until)
        block = self.rewrite.lines.block(self.first)
        for node, since in moved:
            start, end = module.end(since), module.start(until)
            for name in (inner for inner in ast.walk(node) if isinstance(inner, ast.Name)):
                sites = (b.site for b in scope.named(name.id) if b not in self.chain.bindings)
                changes = [site for site in sites if isinstance(site, ast.stmt) and site not in self.postponed]
                if any(start <= module.start(site) < end for site in changes):
                    return False
            between = [
                inner for s in block if start <= module.end(s) and module.start(s) < end for inner in ast.walk(s)
            ]
            later = (inner for inner in between if isinstance(inner, Node) and inner.lineno > since.lineno)
            if any(self._overwrites(inner, node) for inner in later):
                return False
            stores = (
                inner for inner in between if isinstance(inner, ast.Attribute) and isinstance(inner.ctx, ast.Store)
            )
            if any(ast.unparse(store) in ast.unparse(node) for store in stores):
                return False
        return True

    def _overwrites(self, change: ast.AST, read: ast.expr) -> bool:
        """It works in place on a view of something that the expression reads."""
        operation = self.tracer.operation(change)
        if not (operation and operation.in_place and operation.subject):
            return False
        names = [name for name in ast.walk(read) if isinstance(name, ast.Name) and not self.tracer.is_self(name)]
        return not self._aliases([operation.subject]).isdisjoint(self._aliases([*names]))

    def _aliases(self, tensors: list[ast.expr]) -> set[Binding]:
        """Their variables, and those that they are views of."""
        found: set[Binding] = set()
        for tensor in tensors:
            root = self.tracer.root(tensor, _SHARING)
            new = self.tracer.bindings(root) - found if isinstance(root, ast.Name) else frozenset()
            found |= new
            tensors += (binding.value for binding in new if isinstance(binding.value, ast.expr))
        return found

    def _may_rebind(self, query: str) -> bool:
        """The queries are a variable that nothing reads afterwards, in this pass of a loop or the next."""
        node, module = self.layout.query.node, self.rewrite.module
        if not isinstance(node, ast.Name) or node.id != query or not module.function_of(node):
            return False
        if any(isinstance(outer, ast.For | ast.While) for outer in module.ancestors(node)):
            return False
        uses = (use for binding in self.tracer.bindings(node) for use in binding.uses if use not in self.gone)
        later = (use for use in uses if use is not node and module.start(use) > module.start(self.first))
        is_elsewhere = any(self.tracer.name_of(self.tracer.consumer(use)) not in SHAPE_READS for use in later)
        others = (self.layout.key.node, self.layout.value.node)
        is_shared = any(isinstance(n, ast.Name) and n.id == query for other in others for n in ast.walk(other))
        return bool(self.tracer.bindings(node)) and not is_elsewhere and not is_shared

    def _in_one_dtype(self, texts: list[str], mask: Mask) -> tuple[list[str], str]:
        """An upcast of one of q, k and v stays, so the others get it too. Also gives the cast of the result."""
        nodes = [self.layout.query.node, self.layout.key.node, self.layout.value.node]
        upcasts = [
            [is_upcast(self.tracer, self.tracer.operation(o)) for o in self.tracer.origins(n, VIEWS | {"mul", "div"})]
            for n in nodes
        ]
        if not any(map(any, upcasts)):
            return texts, ""
        need(not any(is_double(self.tracer, node) for node in nodes), "the others would be fp32 beside float64")
        need(mask.text is None or mask.is_bool, "the bias may have another dtype than the upcast operands")
        value = self.tracer.root(nodes[2])
        need(all(upcasts[2]) or is_path(value), "the values are computed in line")
        wide = [
            text if all(found) else f"{as_primary(text)}.float()" for text, found in zip(texts, upcasts, strict=True)
        ]
        return wide, "" if all(upcasts[2]) else f".to({ast.unparse(value)}.dtype)"

    def _result_calls(self) -> str:
        """What gives SDPA's result the old one's axes, and its strides if a `view` may depend on them."""
        turn = turned("x", self.layout.result, self.layout.wanted_result)[1:]
        if not _may_be_viewed(self.tracer, self.ending.product.node, set()):
            return turn
        is_turned_last = self.ending.product.pattern is not None and self.ending.weights is self.ending.product.left
        return f".contiguous(){turn}" if is_turned_last else f"{turn}.contiguous()"

    def _remove_steps(self, mask: Mask) -> None:
        rewrite = self.rewrite
        if mask.opening:
            rewrite.prepend(*mask.opening)
        rewrite.prepend(self.last, *mask.lines.get(self.last, []))
        emptied = set()
        for statement in [*self.chain.statements, *self.dead]:
            rewrite.restate(statement, *mask.lines.get(statement, []))
            emptied |= set() if mask.lines.get(statement) else {statement}
        for branch in self.chain.branches:
            if emptied.issuperset([*branch.body, *branch.orelse]):
                need(not rewrite.module.source(branch).startswith("elif"), "a branch would be left empty")
                rewrite.restate(branch)
                emptied.add(branch)
            elif branch.orelse and emptied.issuperset(branch.orelse):
                rewrite.drop_else(branch)
                emptied.difference_update(branch.orelse)
        for statement in emptied:
            is_left_empty = emptied.issuperset(rewrite.lines.block(statement))
            need(not is_left_empty or rewrite.module.parent(statement) in emptied, "a branch would be left empty")

    def _write_call(self, before: list[str], arguments: list[str], calls: str) -> None:
        rewrite, node, last = self.rewrite, self.ending.product.node, self.last
        function = rewrite.names.library(f"torch.nn.functional.{SDPA}")
        call = f"{function}({', '.join(arguments)}){calls}"
        is_conditional = runs_conditionally(self.tracer, node)
        need(not is_conditional or not (before or rewrite.prepended(last)), "the attention is inside an expression")
        rewrite.prepend(last, *before)
        rewrite.replace_with_primary(node, call)
        lines = rewrite.statement_lines(last)[len(rewrite.prepended(last)) :]
        if not is_conditional and not all(rewrite.lines.fits(last, line) for line in lines):
            unit = rewrite.lines.unit
            inside = [unit + ", ".join(arguments)]
            inside = inside if rewrite.lines.fits(last, inside[0]) else [f"{unit}{argument}," for argument in arguments]
            if node is getattr(last, "value", None):
                breaks = rewrite.lines.newline + rewrite.lines.indent(last)
                rewrite.replace_with_primary(node, breaks.join([f"{function}(", *inside, f"){calls}"]))
            else:
                name = self._result_name()
                is_short = rewrite.lines.fits(last, f"{name} = {call}")
                rewrite.prepend(
                    last, *([f"{name} = {call}"] if is_short else [f"{name} = {function}(", *inside, f"){calls}"])
                )
                rewrite.replace_with_primary(node, name)
        later = drop_deletions(rewrite, self.chain, self.postponed)
        rebound = {n.id for n in ast.walk(last) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        between = [name for name in later if name not in rebound and self._stays_deleted(name)]
        if between and not isinstance(last, ast.Return):
            rewrite.follow(last, f"del {', '.join(between)}")

    def _stays_deleted(self, name: str) -> bool:
        return all(
            isinstance(binding.site, ast.Delete) for binding in self.tracer.scope(self.last).before(self.last, name)
        )

    def _result_name(self) -> str:
        """The statement's own target, if it does not read that too."""
        match self.last:
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                replaced = set(ast.walk(self.ending.product.node))
                if not any(isinstance(n, ast.Name) and n.id == name and n not in replaced for n in ast.walk(value)):
                    return name
        return self.rewrite.names.fresh("attended", "attn_output")


def _may_be_viewed(tracer: Tracer, node: Node, seen: set[Node]) -> bool:
    """A product is contiguous, but SDPA's result takes the strides of the queries, and `view` can then fail."""
    seen.add(node)
    for _, operation in tracer.consumers(node):
        if operation is None:
            return True
        keeps_strides = operation.name in TRANSPOSES | CASTS | ARITHMETIC | {"dropout", "squeeze", "unsqueeze"}
        if keeps_strides and operation.node not in seen and _may_be_viewed(tracer, operation.node, seen):
            return True
        if not keeps_strides and operation.name not in _ANY_STRIDES:
            return True
    return False
