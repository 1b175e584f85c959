"""The rewrite to `scaled_dot_product_attention`, offered only where that computes the same thing."""

import ast
from collections.abc import Iterable, Sequence

from firstfault_engine.analysis.def_use.bindings import Binding, Node
from firstfault_engine.analysis.def_use.kinds import is_double, is_upcast
from firstfault_engine.analysis.operator_table import ARITHMETIC, SHAPE_READS, TRANSPOSES, VIEWS
from firstfault_engine.fixes.rewriting.proof import cut_out
from firstfault_engine.fixes.rewriting.rewrite import Rewrite, as_primary
from firstfault_engine.fixes.rewriting.unavailable import offered_as, require, require_torch
from firstfault_engine.fixes.rewriting.upcasting import is_path, runs_conditionally, tensor_of
from firstfault_engine.model.findings import Fix, InputRole
from firstfault_rules.lint._attention.sites import AttentionSite
from firstfault_rules.lint.attention_overflow.sdpa.arguments import causal_argument, dropout_argument, scale_argument
from firstfault_rules.lint.attention_overflow.sdpa.chain import Chain, Ending, read_chain
from firstfault_rules.lint.attention_overflow.sdpa.dead_code import drop_deletions, find_dead, other_reads, restate_read
from firstfault_rules.lint.attention_overflow.sdpa.layout import Layout, arranged, read_layout, turned
from firstfault_rules.lint.attention_overflow.sdpa.mask_size import check_merged_size, take_out_reshapes
from firstfault_rules.lint.attention_overflow.sdpa.masks import Mask, has_own_dtype, merge_masks, opening_full_rows
from firstfault_rules.lint.attention_overflow.sdpa.result import SHARING, result_calls
from firstfault_rules.lint.attention_overflow.sdpa.shortcuts import Shortcuts, take_shortcuts, with_stand_ins
from firstfault_rules.lint.attention_overflow.sdpa.support import (
    WITH_SCALE_AND_FUSED_MASKS,
    WITH_SDPA,
    caveat,
    check_project,
    for_fused_kernel,
    ndim_of_scores,
    needs_fused_kernel,
)

SDPA = "scaled_dot_product_attention"


@offered_as(f"Use {SDPA}")
def sdpa_fix(site: AttentionSite, meeting: Sequence[AttentionSite]) -> Fix:
    """Returns the fix. `meeting` are all the sites whose scores reach this softmax."""
    require_torch(site.def_use.context, WITH_SDPA, "it")
    require(len(meeting) == 1, "the scores come from more than one product, and it takes only one")
    require(site.helper is None, "the scores are computed in another function than their softmax")
    rewrite = Rewrite(site.def_use, site.product.node)
    block = rewrite.lines.block(rewrite.module.statement_of(site.product.node))
    chain, ending = read_chain(site.def_use, site.product, block)
    layout = read_layout(site.def_use, chain, ending)
    check_project(site.def_use.context, chain)
    replaced = [*chain.statements, *find_dead(site.def_use, chain)[0]]
    shortcuts = take_shortcuts(site.def_use, chain, ending, layout)
    _Writer(rewrite, chain, ending, layout, shortcuts).write()
    roles: dict[ast.expr, InputRole] = {
        tensor_of(site.def_use, layout.value.node): "value",
        tensor_of(site.def_use, layout.key.node): "key",
        tensor_of(site.def_use, layout.query.node): "query",
    }
    proof = cut_out(rewrite, replaced, ending.product.node, roles)
    if proof and "..." not in layout.query.axes:
        proof.axes = len(layout.query.axes)
    return Fix(
        id="sdpa",
        title=f"Use {SDPA}{caveat(site.def_use, chain, layout)}",
        safety="unsafe",
        edits=rewrite.edits(),
        proof=with_stand_ins(proof, shortcuts) if proof and shortcuts.steps else proof,
    )


class _Writer:
    def __init__(self, rewrite: Rewrite, chain: Chain, ending: Ending, layout: Layout, shortcuts: Shortcuts) -> None:
        self.rewrite, self.chain, self.ending, self.layout = rewrite, chain, ending, layout
        self.shortcuts = shortcuts
        self.def_use = rewrite.def_use
        self.first = rewrite.module.statement_of(chain.product.node)
        self.last = rewrite.module.statement_of(ending.product.node)
        require(not hasattr(self.last, "body"), "the attention stands in the condition or the header of a block")
        block = rewrite.lines.block(self.first)
        between = block[block.index(self.first) : block.index(self.last)]
        deletions = (statement for statement in between if isinstance(statement, ast.Delete))
        self.postponed = [each for each in deletions if all(isinstance(name, ast.Name) for name in each.targets)]
        self.dead, self.gone = find_dead(self.def_use, chain)

    def write(self) -> None:
        rewrite, chain, layout = self.rewrite, self.chain, self.layout
        self._check_scope()
        query, key = arranged(rewrite, layout.query), arranged(rewrite, layout.key)
        self._restate_reads(query, key)
        split = take_out_reshapes(self.def_use, chain, self.ending, layout)
        ndim = 4 if split else ndim_of_scores(self.def_use, chain, layout)
        check_merged_size(self.def_use, chain, ndim)
        mask = self._merge_masks(query, key)
        value = arranged(rewrite, layout.value)
        scale, scaled, factors = scale_argument(rewrite, chain, query)
        has_factor, query = scaled != query, scaled
        dropout, rates = dropout_argument(rewrite, chain)
        is_causal, tests = causal_argument(rewrite, self.shortcuts.causal)
        read = [(node, self.first) for node in (layout.query.node, layout.key.node)]
        read += [*factors, *rates, *tests, *((size, self.first) for size in split)]
        require(self._are_stable(read, self.last), "an input of the attention changes before the values are weighted")
        context = self.def_use.context
        if not self.shortcuts.scales:
            require_torch(context, WITH_SCALE_AND_FUSED_MASKS, "its `scale=`")
        if mask.text:
            require_torch(context, WITH_SCALE_AND_FUSED_MASKS, "a mask in its fused kernels")

        (query, key, value), undo = self._in_one_dtype([query, key, value], mask, has_factor)
        if split:
            sizes = ", ".join(map(rewrite.text, split))
            query, key, value = (f"{as_primary(text)}.unflatten(0, ({sizes}))" for text in (query, key, value))
            undo = f".flatten(0, 1){undo}"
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
        tensors = [query, key, value]
        if context.torch_version and needs_fused_kernel(context):
            tensors, squeezes = for_fused_kernel(context.torch_version, tensors, layout, ndim)
            undo = squeezes + undo
        options = {"attn_mask": mask.text, "dropout_p": dropout, "is_causal": is_causal}
        options["scale"] = None if self.shortcuts.scales else scale
        arguments = [*tensors, *(f"{name}={text}" for name, text in options.items() if text)]
        self._remove_steps(mask)
        self._write_call(before, arguments, undo + result_calls(self.def_use, self.ending, layout))
        rewrite.hand_comments_to(self.last)

    def _check_scope(self) -> None:
        function = self.rewrite.module.function_of(self.first)
        shared = (
            (node for node in ast.walk(function) if isinstance(node, ast.Global | ast.Nonlocal)) if function else ()
        )
        names = {binding.name for binding in self.chain.bindings}
        require(
            all(names.isdisjoint(declared.names) for declared in shared), "the weights are kept outside the function"
        )
        parts = (node for statement in [*self.chain.statements, self.last] for node in ast.walk(statement))
        require(not any(isinstance(node, ast.NamedExpr) for node in parts), "a step of the attention assigns with `:=`")
        for step in self.chain.of_kind("shift"):
            assert step.operand
            peaks = (found for node in ast.walk(step.operand) if (found := self.def_use.operation(node)))
            peak = require(
                next((found for found in peaks if found.name in ("amax", "max")), None),
                "the maximum of the scores is kept in a variable",
            )
            axis, keepdim = peak.argument(1, "dim"), peak.argument(2, "keepdim", "keepdims")
            is_of_rows = axis and keepdim and (ast.unparse(axis), ast.unparse(keepdim)) == ("-1", "True")
            require(
                bool(is_of_rows) and self.def_use.name_of(step.operand) not in ARITHMETIC,
                "what is subtracted from the scores is not the maximum of each row",
            )

    def _restate_reads(self, query: str, key: str) -> None:
        operands = [(self.layout.query.node, self.first), (self.layout.key.node, self.first)]
        for use in other_reads(self.def_use, self.chain, self.gone):
            statement = self.rewrite.module.statement_of(use)
            read = self.def_use.consumer(use)
            is_limit = isinstance(read, ast.expr) and self.def_use.name_of(self.def_use.consumer(read)) == "finfo"
            require(not is_limit, "a bias of fp16's lowest value would not hide a key among larger scores")
            require(not self._reads_dtype_after_cast(use), "the dtype of the weights is read, and may not be that of q")
            require(
                self._can_repeat_operands() and not self.layout.is_turned and not self._is_reshaped(use),
                "the scores' shape is read, and cannot be taken from q and k",
            )
            is_later = self.rewrite.module.start(statement) > self.rewrite.module.start(self.last)
            require(
                self._are_stable(operands, statement) and not (is_later and self.postponed),
                "the scores' shape is read after q or k has changed",
            )
            restate_read(self.rewrite, self.chain, use, self._plain(query), self._plain(key))

    def _reads_dtype_after_cast(self, use: ast.Name) -> bool:
        """Whether it reads the dtype once the weights have been made and cast."""
        module, casts = self.rewrite.module, self.chain.of_kind("cast")
        is_after = all(module.end(step.statement) <= module.start(use) for step in self.chain.of_kind("softmax"))
        return bool(casts) and is_after and self.def_use.name_of(self.def_use.consumer(use)) == "dtype"

    def _is_reshaped(self, use: ast.Name) -> bool:
        """Whether this use may see the scores between the two reshapes around a mask."""
        places = [self.rewrite.module.end(step.statement) for step in self.chain.of_kind("reshape")]
        reads_shape = self.def_use.name_of(self.def_use.consumer(use)) not in ("dtype", "device")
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
        tensors = (tensor_of(self.def_use, side.node) for side in (self.layout.query, self.layout.key))
        return ast.unparse(node) in map(ast.unparse, tensors)

    def _can_repeat_operands(self) -> bool:
        return all(is_path(tensor_of(self.def_use, side.node)) for side in (self.layout.query, self.layout.key))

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
        require(
            self._can_repeat_operands() or not any(f"{self._plain(query)}." in str(text) for text in written),
            "the queries are not in a variable, and the mask needs their shape or dtype",
        )
        return mask

    def _are_stable(self, moved: Iterable[tuple[ast.expr, ast.stmt]], until: ast.stmt) -> bool:
        """Whether nothing that these expressions read is changed between their old statements and `until`."""
        module = self.rewrite.module
        scope = self.def_use.scope(until)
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
        """Whether it works in place on a view of something that the expression reads."""
        operation = self.def_use.operation(change)
        if not (operation and operation.in_place and operation.subject):
            return False
        names = [name for name in ast.walk(read) if isinstance(name, ast.Name) and not self.def_use.is_self(name)]
        return not self._aliases([operation.subject]).isdisjoint(self._aliases([*names]))

    def _aliases(self, tensors: list[ast.expr]) -> set[Binding]:
        """Their variables, and those that they are views of."""
        found: set[Binding] = set()
        for tensor in tensors:
            root = self.def_use.root(tensor, SHARING)
            new = self.def_use.bindings(root) - found if isinstance(root, ast.Name) else frozenset()
            found |= new
            tensors += (binding.value for binding in new if isinstance(binding.value, ast.expr))
        return found

    def _may_rebind(self, query: str) -> bool:
        """Whether the queries are a variable that nothing reads afterwards, in this pass of a loop or the next."""
        node, module = self.layout.query.node, self.rewrite.module
        if not isinstance(node, ast.Name) or node.id != query or not module.function_of(node):
            return False
        if any(isinstance(outer, ast.For | ast.While) for outer in module.ancestors(node)):
            return False
        uses = (use for binding in self.def_use.bindings(node) for use in binding.uses if use not in self.gone)
        later = (use for use in uses if use is not node and module.start(use) > module.start(self.first))
        is_elsewhere = any(self.def_use.name_of(self.def_use.consumer(use)) not in SHAPE_READS for use in later)
        others = (self.layout.key.node, self.layout.value.node)
        is_shared = any(isinstance(n, ast.Name) and n.id == query for other in others for n in ast.walk(other))
        return bool(self.def_use.bindings(node)) and not is_elsewhere and not is_shared

    def _in_one_dtype(self, texts: list[str], mask: Mask, has_factor: bool) -> tuple[list[str], str]:
        """q, k and v in the wider of their dtypes, and the cast of the result.

        The product shows that q and k have one dtype, but a cast or a wider bias lets the values have another.
        """
        def_use, chain = self.def_use, self.chain
        nodes = [self.layout.query.node, self.layout.key.node, self.layout.value.node]
        origins = [def_use.origins(node, VIEWS | {"mul", "div"}) for node in nodes]
        are_upcast = [all(is_upcast(def_use, def_use.operation(each)) for each in found) for found in origins]
        require(not (has_factor and are_upcast[0]) or are_upcast[2], "its factor may give q another dtype than k")
        queries, _, values = map(def_use.context.precision, nodes)
        is_mixed = queries.dtype != values.dtype and not queries.autocast
        is_mixed |= any(has_own_dtype(def_use, each) for found in origins for each in found)
        is_recast = any("dtype" in step.operation.keywords for step in chain.of_kind("softmax"))
        if all(are_upcast) or not (is_mixed and (is_recast or chain.of_kind("cast", "bias"))):
            return texts, ""
        require(not any(is_double(def_use, node) for node in nodes), "only some of q, k and v are cast to float64")
        require(mask.text is None or mask.is_bool, "q, k, v and the bias may have different dtypes")
        query, key, value = map(as_primary, texts)
        values_tensor = ast.unparse(tensor := def_use.root(nodes[2]))
        if are_upcast[0] and is_path(tensor):
            return [texts[0], texts[1], f"{value}.float()"], f".type_as({values_tensor})"
        if are_upcast[2]:
            return [f"{query}.float()", f"{key}.float()", texts[2]], ""
        queries_tensor = tensor_of(def_use, nodes[0])
        require(is_path(tensor) and is_path(queries_tensor), "q, k and v may have different dtypes")
        if values.dtype == "fp32" and queries.dtype != "fp32":
            return [f"{query}.type_as({values_tensor})", f"{key}.type_as({values_tensor})", texts[2]], ""
        return [*texts[:2], f"{value}.type_as({ast.unparse(queries_tensor)})"], f".type_as({values_tensor})"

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
                require(not rewrite.module.source(branch).startswith("elif"), "it would leave a branch empty")
                rewrite.restate(branch)
                emptied.add(branch)
            elif branch.orelse and emptied.issuperset(branch.orelse):
                rewrite.drop_else(branch)
                emptied.difference_update(branch.orelse)
        for statement in emptied:
            is_left_empty = emptied.issuperset(rewrite.lines.block(statement))
            require(not is_left_empty or rewrite.module.parent(statement) in emptied, "it would leave a branch empty")

    def _write_call(self, before: list[str], arguments: list[str], calls: str) -> None:
        rewrite, node, last = self.rewrite, self.ending.product.node, self.last
        function = rewrite.names.library(f"torch.nn.functional.{SDPA}")
        call = f"{function}({', '.join(arguments)}){calls}"
        is_conditional = runs_conditionally(self.def_use, node)
        require(
            not is_conditional or not (before or rewrite.prepended(last)),
            "the attention runs only in one arm of an expression, and its mask needs lines ahead of it",
        )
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
            isinstance(binding.site, ast.Delete) for binding in self.def_use.scope(self.last).before(self.last, name)
        )

    def _result_name(self) -> str:
        """The statement's own target, if it does not read that too."""
        match self.last:
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                replaced = set(ast.walk(self.ending.product.node))
                if not any(isinstance(n, ast.Name) and n.id == name and n not in replaced for n in ast.walk(value)):
                    return name
        return self.rewrite.names.fresh("attended", "attn_output")
