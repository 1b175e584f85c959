"""Some labels count, and a model that predicts the next token is given that one as its label."""

from __future__ import annotations

import ast
import functools
import weakref
from typing import NamedTuple

import torch
from torch import Tensor, nn

from firstfault_probe.crash.frames import Site
from firstfault_probe.steps import signed
from firstfault_probe.training import search, source
from firstfault_probe.training.graph import Graph, Node, kind_of, maker, path_to_maker
from firstfault_probe.training.inputs.timeline import Timeline
from firstfault_probe.training.loop import Loop
from firstfault_probe.training.readings import plain_tensors

TOPIC = "labels"
IGNORED_PASSES = 6  # in a row from the start, before it is no longer chance
MIN_TOKENS = 12  # that a label must follow, before it is no longer chance
MAX_LOOKUPS = 8
MAX_LOSSES = 4  # whose labels are compared with the tokens
MASKED = -1e3  # added to an attention score
SHIFTS = (0, 1, 2)
MAX_STEPS_TO_SHIFT = 4

_ALIGNED = ("Add", "Mul", "NativeDropout", "ToCopy", "Transpose", "Permute", "View", "Relu")
_SHIFTING = ("Cat", "Roll", "ConstantPadNd", "CopySlices", "Slice")
_LABELS = frozenset({"label", "labels", "target", "targets", "y"})
_LOSS_CALLS = search.calls("cross_entropy", "nll_loss")


class Lookup(NamedTuple):
    layer: weakref.ref[nn.Module]
    call: int  # of this layer in the pass, from 0
    ids: Tensor


class NextToken(NamedTuple):
    """The lookup whose next token is the label."""

    layer: weakref.ref[nn.Module]
    call: int
    time_axis: int


class Labels:
    def __init__(self, loop: Loop, timeline: Timeline) -> None:
        self.findings, self.board, self.readings, self.timeline = loop.findings, loop.board, loop.readings, timeline
        self.next_token: NextToken | None = None
        self.ignored_passes: int | None = 0  # None once a label has counted
        self._told_at: Site | None = None
        self._lookups: list[Lookup] = []
        self._sequence_layers: list[bool] = []  # whether each is causal

    def module_called(self, module: nn.Module, args: tuple[object, ...]) -> None:
        takes_series = self.findings.is_deep and isinstance(module, (nn.Linear, nn.RNNBase))
        for ids in plain_tensors(args[:1]) if len(self._lookups) < MAX_LOOKUPS else ():
            if isinstance(module, nn.Embedding) or (takes_series and ids.dim() == 3 and not ids.requires_grad):
                call = sum(each.layer() is module for each in self._lookups)
                self._lookups.append(Lookup(weakref.ref(module), call, ids))
        if isinstance(module, nn.RNNBase):
            self._sequence_layers.append(not module.bidirectional)

    def clear(self) -> None:
        self._lookups, self._sequence_layers = [], []

    def check(self, graph: Graph, step: int) -> None:
        self._check_series(graph)
        nodes = graph.of_kind("NllLoss")  # A loss may be taken in chunks, most of which are padding.
        targets = [target for node in nodes if (target := graph.saved(node, "target")) is not None]
        if not nodes or len(targets) < len(nodes):
            return
        counted = [target != signed(node._saved_ignore_index) for node, target in zip(nodes, targets)]
        at = self.timeline.line_of(graph, nodes[0], _LOSS_CALLS)  # By the time of the answer, the graph is gone.
        if self.ignored_passes is not None:
            index = signed(nodes[0]._saved_ignore_index)
            judge = functools.partial(self._judge_ignored, index, at, step, graph.is_whole_loss(nodes))
            self.readings.ask([each.any() for each in counted], judge)
        pairings, numbers = [], []
        for node, target, counts in zip(nodes[:MAX_LOSSES], targets, counted):
            for lookup in self._lookups if _starts_at_first_token(node) else ():
                for axis in (1, 0):
                    if misses := _misses(lookup.ids, target, counts, axis):
                        pairings.append(NextToken(lookup.layer, lookup.call, axis))
                        numbers += misses
        if pairings:
            judge = functools.partial(self._judge_shift, pairings, at, step)
            self.readings.ask([self._is_causal(graph), *numbers], judge)

    def _check_series(self, graph: Graph) -> None:
        """A forecaster whose target is its input one step later predicts the next token too."""
        for node in graph.of_kind("MseLoss", "SmoothL1Loss", "HuberLoss")[:1] if self._lookups else ():
            target = graph.saved(node, "target")
            for layer, call, series in self._lookups[:1]:
                if target is not None and target.numel() == series.numel() and series.dim() == 3:
                    target = target.reshape(series.shape)
                    is_next = target[:, :-1].eq(series[:, 1:]).all() & target.ne(series).any()
                    self.readings.ask([is_next], functools.partial(self._judge_series, NextToken(layer, call, 1)))

    def _judge_series(self, next_token: NextToken, is_next: list[float]) -> None:
        self.next_token = next_token if is_next[0] else self.next_token

    def _judge_ignored(self, index: int, at: Site | None, step: int, is_whole: bool, counts: list[float]) -> None:
        if self.ignored_passes is None:
            return
        # Ranks that split each sequence between them may have only its prompt, or only its padding.
        is_shared = torch.distributed.is_available() and torch.distributed.is_initialized()
        if is_shared and any(counts):
            self.board.post(TOPIC)
        if any(counts) or (is_shared and self.board.read(TOPIC)):
            self.findings.withdraw("labels-all-ignored", self._told_at, "A later batch had labels that count.")
            self.ignored_passes = None
            return
        self.ignored_passes += 1
        if self.ignored_passes == IGNORED_PASSES:
            origin = _masking_site(index)
            self._told_at = origin or at
            summary = f"Every label in each of the first {IGNORED_PASSES} batches is {index}, which the loss ignores."
            self.findings.tell(
                "labels-all-ignored", summary, origin=origin, at=at, step=step, is_certain=is_whole, ignore_index=index
            )

    def _judge_shift(self, pairings: list[NextToken], at: Site | None, step: int, values: list[float]) -> None:
        is_causal, *values = values
        fitting: dict[int, NextToken] = {}
        for pairing in pairings:
            for shift in SHIFTS:
                compared, missed, *values = values
                if compared >= MIN_TOKENS and not missed:
                    fitting.setdefault(shift, pairing)
        if 1 in fitting:  # Further heads may look further ahead.
            self.next_token = fitting[1] if len(fitting) == 1 or 0 not in fitting else None
        elif set(fitting) == {2}:
            summary = "The label of each position is the token two places ahead, and not the next one."
            self.findings.tell("labels-shifted-twice", summary, origin=_shifting_site(), at=at, step=step)
        elif set(fitting) == {0} and is_causal:
            summary = "The label of each position is the very token that the causal model is given there."
            self.findings.tell("labels-not-shifted", summary, origin=at, step=step)

    def _is_causal(self, graph: Graph) -> Tensor:
        """Whether each position hears only those before it. An autoencoder may well be asked for its own input."""
        if _moves_embeddings(graph):
            return torch.zeros(())
        is_one_recurrence = self._sequence_layers == [True] and not graph.of_kind("Expand", "Repeat")
        if (is_one_recurrence and graph.of_kind("Embedding")) or any(
            getattr(node, "_saved_is_causal", False) for node in graph.users
        ):
            return torch.ones(())
        for node in graph.of_kind("Softmax", "SafeSoftmax")[:1]:
            weights = graph.saved(node, "result")
            if weights is not None and weights.dim() > 2 and weights.shape[-1] == weights.shape[-2] > 2:
                return weights[..., 0, 1:].eq(0).all() & weights[..., -1, :].ne(0).any()
        for node in (each for each in graph.users if kind_of(each).startswith("ScaledDotProduct")):
            name = next((each for each in ("attn_mask", "attn_bias") if hasattr(node, f"_raw_saved_{each}")), None)
            mask = graph.saved(node, name) if name else None
            if mask is not None and mask.shape[-1] == mask.shape[-2] > 2:
                return mask[..., 0, 1:].lt(MASKED).all() & mask[..., -1, 1:].gt(MASKED).any()
        return torch.zeros(())


def _moves_embeddings(graph: Graph) -> bool:
    """Whether the model shifts its input itself, as by putting an image or a start vector first."""
    nodes = set(graph.of_kind("Embedding"))
    for _ in range(MAX_STEPS_TO_SHIFT):
        nodes = {user for node in nodes for user in graph.users[node] if kind_of(user) in _ALIGNED + _SHIFTING}
        if any(kind_of(node) in _SHIFTING for node in nodes):
            return True
    return False


def _starts_at_first_token(loss: Node) -> bool:
    """Whether the logits that the loss gets are those of the positions from 0, in their order."""
    inner = maker(loss)
    path = path_to_maker(loss) + (path_to_maker(inner) if kind_of(inner) == "LogSoftmax" else [])
    return not any(kind_of(node) in ("Index", "Cat") or getattr(node, "_saved_start", 0) for node in path)


def _misses(ids: Tensor, target: Tensor, counted: Tensor, time_axis: int) -> list[Tensor]:
    """For each shift: how many labels can be compared with the token so far ahead, and how many differ from it."""
    if ids.dim() != 2 or ids.device != target.device:
        return []
    length, rows = ids.shape[time_axis], ids.shape[1 - time_axis]
    if length < 4 or target.numel() not in (rows * length, rows * (length - 1)):
        return []
    if time_axis:
        target, counted = target.reshape(rows, -1), counted.reshape(rows, -1)
    else:
        ids, target, counted = ids.T, target.reshape(-1, rows).T, counted.reshape(-1, rows).T
    numbers = []
    for shift in SHIFTS:
        span = min(length - shift, target.shape[1])
        differs = target[:, :span] != ids[:, shift : shift + span]
        numbers += [counted[:, :span].sum(), (differs & counted[:, :span]).sum()]
    return numbers


def _masking_site(index: int) -> Site | None:
    statements = search.nearby_statements()
    constants = [
        each for each in statements if isinstance(each.node, ast.Assign) and _is_number(each.node.value, index)
    ]
    names = {name for each in constants for name in each.bound if name.isidentifier()}

    def is_index(node: ast.AST) -> bool:
        return _is_number(node, index) or (isinstance(node, ast.Name) and node.id in names)

    def masks(statement: source.Statement) -> bool:
        tests = [each for each in statement.parts if isinstance(each, ast.Compare) or _is_setting(each)]
        passive = {id(node) for each in tests for node in ast.walk(each)}
        is_definition = statement in constants and set(statement.bound) <= names
        return not is_definition and any(is_index(each) and id(each) not in passive for each in statement.parts)

    if index >= 0:  # Such a number stands in too many places to say anything.
        return search.only(search.matching(statements, _is_setting))
    masking = [each for each in statements if masks(each)]
    overwriting = [each for each in masking if any("[" in name for name in each.bound)]
    return search.only([each.site for each in masking]) or search.only([each.site for each in overwriting])


def _is_setting(node: ast.AST) -> bool:
    return isinstance(node, ast.keyword) and node.arg == "ignore_index"


def _is_number(node: ast.AST, number: int) -> bool:
    return isinstance(node, (ast.Constant, ast.UnaryOp)) and ast.unparse(node) == str(number)


def _shifting_site() -> Site | None:
    """The line that drops the first token. Where the user's code does so twice, either is one too many."""

    def shifts(node: ast.AST) -> bool:
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load) and "argv" not in ast.unparse(node):
            starts = [each.lower for each in ast.walk(node.slice) if isinstance(each, ast.Slice) and each.lower]
            return any(ast.unparse(each) == "1" or ast.unparse(each).endswith("+ 1") for each in starts)
        return search.called_name(node) == "roll"

    statements = search.nearby_statements()
    sites = search.matching(statements, shifts)
    if len(sites) > 2:
        sites = search.matching((each for each in statements if _LABELS & source.words_in(each.text)), shifts)
    return sites[0] if 0 < len(sites) <= 2 else None
