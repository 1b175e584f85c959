"""Answers questions about one file from the recordings that pass through it, and follows the rest on demand."""

import ast
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import reduce
from pathlib import Path
from typing import TypeAlias
from weakref import WeakKeyDictionary

from firstfault_engine.analysis.flow.auditing import Auditor
from firstfault_engine.analysis.flow.candidates import Candidates
from firstfault_engine.analysis.flow.core.cooperative import Pause
from firstfault_engine.analysis.flow.core.recording import (
    EntryPoint,
    Evaluated,
    Observation,
    Recording,
    UnseenModel,
    precision_of,
)
from firstfault_engine.analysis.flow.entry_points import callers_of, definitions_at, names_16_bits, only_demonstrates
from firstfault_engine.analysis.flow.index import Index
from firstfault_engine.analysis.flow.interpreter import Start, follow_locally, follow_supposed, look_up_callee
from firstfault_engine.analysis.flow.operations import written_as
from firstfault_engine.analysis.flow.usage import Usage, top_definition
from firstfault_engine.analysis.module import FunctionNode, Module, Span, span_of
from firstfault_engine.analysis.precision import (
    RISK,
    CastExtent,
    Evaluation,
    LayerUse,
    Origin,
    Place,
    Precision,
    bf16_origin,
    join_facts,
)
from firstfault_engine.analysis.workspace import Workspace
from firstfault_engine.model.findings import TextEdit

# What has been followed on demand for each file, while no file changes. Many files may ask about the same helper.
Followed: TypeAlias = "WeakKeyDictionary[Module, dict[object, Recording]]"


class FlowResults:
    _is_draft = False
    _meets_16_bits: bool | None = None

    def __init__(
        self,
        workspace: Workspace,
        index: Index,
        module: Module,
        assume_fp16: bool,
        pause: Pause,
        followed: "Followed | None" = None,
    ) -> None:
        self.recordings = index.recordings_through(module.path)
        self.files_consulted: set[Path] = set()  # whose code the rules have looked at themselves
        self._pause = pause
        self._workspace = workspace
        self._index = index
        self._module = module
        self._assume_fp16 = assume_fp16
        self._local: dict[object, Recording] = {}  # what these answers rest on
        self._followed = {} if followed is None else followed.setdefault(module, {})
        self._looked_up: dict[ast.Call, tuple[Recording, bool]] = {}
        runs = {} if assume_fp16 or self._is_draft else index.runs_with_unseen_models()
        self.basis = [*self.recordings, *runs.values()]  # all that the answers rest on
        entries = index.entries_through(module.path)
        self._usage = Usage(workspace, entries)
        self._candidates = Candidates(workspace, runs, module, self._usage)
        self._demonstrations = [
            recording for entry, recording in entries.items() if only_demonstrates(workspace, entry, module.path)
        ]

    def go_on_from(self, earlier: "FlowResults") -> None:
        """Takes over what was followed for earlier questions. Nothing that it read may have changed since."""
        if earlier._module is self._module:
            self._local = dict(earlier._local)

    @property
    def local_recordings(self) -> list[Recording]:
        """What has been followed so far to answer questions."""
        return list(self._local.values())

    @property
    def files_read(self) -> set[Path]:
        looked_up = (recording for recording, _ in self._looked_up.values())
        read = {path for each in (*self.recordings, *self.local_recordings, *looked_up) for path in each.read}
        return read | self._usage.files_read | self.files_consulted

    @property
    def meets_16_bits(self) -> bool:
        if self._meets_16_bits is None:  # no `cached_property`, since it may pause
            self._meets_16_bits = (
                self._assume_fp16
                or self._is_draft
                or names_16_bits(self._module.text)  # a cast may leave no trace
                or any(each.sources or each.has_bf16 or each.unseen_models for each in self.recordings)
                or self._candidates.are_possible
            )
        return self._meets_16_bits

    def precision(self, node: ast.expr) -> Precision:
        seen = self._observations(node)
        if not seen:
            return Precision("other")
        worst = max(seen, key=_risk)
        alike = [observation.tensor for observation in seen if observation.tensor.dtype == worst.tensor.dtype]
        result = precision_of(worst.tensor, worst.call_context)
        return result._replace(
            autocast=result.autocast or next((s.call_context.autocast for s in seen if s.call_context.autocast), None),
            facts=reduce(join_facts, (tensor.facts for tensor in alike)),
            bf16=result.bf16 or next(filter(None, (bf16_origin(*s.tensor[:2]) for s in seen)), None),
            varies=result.varies or any(s.tensor.dtype not in (worst.tensor.dtype, "other") for s in seen),
            learned=all(tensor.learned for tensor in alike),
            unscaled=next((s.tensor.unscaled for s in seen if s.tensor.unscaled), None),
        )

    def operations(self, names: Collection[str], where: Callable[[ast.expr], object] | None) -> list[Evaluation]:
        nodes = {span_of(node): node for node in self._written_as(names) if not where or where(node)}
        found: dict[Span, dict[Evaluated, None]] = {}
        path = self._module.path
        for span, node in nodes.items():
            ways = (way for each in self._recordings_at(node) for way in each.operations.get(path, {}).get(span, ()))
            found[span] = dict.fromkeys(way for way in ways if way.name in names)
        for recording in (*self.recordings, *self.local_recordings):  # layers, whose calls do not say what they are
            for span, recorded in recording.operations.get(path, {}).items():
                if span not in nodes and (named := [way for way in recorded if way.name in names]):
                    found.setdefault(span, {}).update(dict.fromkeys(named))
        listed = []
        for span in sorted(span for span in found if found[span]):
            at = nodes.get(span) or self._module.expression_at(span)
            if at and (span in nodes or not where or where(at)):
                listed += [_evaluation(at, way) for way in sorted(found[span], key=_risk_of_way, reverse=True)]
        return listed

    def constants(self, node: ast.expr) -> tuple[object, ...]:
        if isinstance(node, ast.Constant):
            return (node.value,)
        if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice | ast.Tuple):
            return ()  # a part of a tensor, which is not worth following code for
        on_runs = [seen for recording in self._proofs for seen in self._seen_by(recording, node)]
        if on_runs and not self._assume_fp16 and not any(seen.constants for seen in on_runs):
            return ()  # what is supposed would change its dtype, and not make it a constant
        seen = self._observations(node)
        # Code that picks a constant by the dtype is judged by what it picks for fp16.
        relevant = [observation for observation in seen if observation.call_context.is_half] or seen
        return tuple(dict.fromkeys(constant.value for observation in relevant for constant in observation.constants))

    def is_unused(self, node: ast.AST, origin: Origin | None) -> bool:
        """Whether nothing uses a node's class, from which its 16 bits come too. `origin` is None if it needs none."""
        path, top = self._module.path, top_definition(self._module, node)
        if self._assume_fp16 or self._is_draft or not isinstance(top, ast.ClassDef):
            return False
        is_own = not origin or (
            origin.place.path == path and top.lineno <= origin.place.span[0] <= (top.end_lineno or 0)
        )
        return is_own and self._usage.is_unused(path, top.name)

    def is_switched_off(self, node: ast.AST) -> bool:
        return not self._assume_fp16 and not self._is_draft and self._usage.is_switched_off(self._module, node)

    def is_passed_by(self, node: ast.AST) -> bool:
        return not self._is_draft and self._usage.switches.is_passed_by(self._module, node)

    def is_rank(self, node: ast.expr) -> bool:
        return any(
            observation.is_rank for recording in self.recordings for observation in self._seen_by(recording, node)
        )

    def wrapped_at(self, node: ast.expr) -> Place | None:
        owners = (
            (recording, observation.tensor.owner)
            for recording in self.recordings
            for observation in self._seen_by(recording, node)
        )
        return next(
            (
                recording.wrapped[owner]
                for recording, owner in owners
                if owner is not None and owner in recording.wrapped
            ),
            None,
        )

    def callee(self, call: ast.Call) -> str | EntryPoint | None:
        place = Place(self._module.path, span_of(call))
        return next((each.callees[place] for each in self._recordings_of_callee(call) if place in each.callees), None)

    def callers(self, function: FunctionNode) -> list[Place]:
        entry = EntryPoint(self._module.path, function.lineno)
        return sorted(
            {place for recording in self.recordings for place, callee in recording.callees.items() if callee == entry}
        )

    def uses(self, made_by: list[ast.Call]) -> list[LayerUse]:
        """Returns the uses of libraries' layers in fp16, in order. Those of other files count, if on the same run."""
        recordings = dict.fromkeys(self.recordings)
        if self._assume_fp16:
            for call in made_by:
                owner = self._module.class_of(call)
                methods = (member for member in (owner.body if owner else ()) if isinstance(member, FunctionNode))
                recordings |= {self._follow(method.lineno): None for method in methods if method.name == "forward"}
        return [use for recording in recordings for use in recording.uses]

    def extent(self, origin: Origin) -> CastExtent | None:
        """Returns all that has to change with this cast.

        None if an entry point that shares it was not followed to its end.
        """
        recordings: list[Recording] = []
        sources, pending = {origin}, [origin]
        while pending:
            source = pending.pop()
            for recording in self._index.recordings_through((source.chosen or source).place.path):
                if recording not in recordings and any(_overlap(source, other) for other in recording.sources):
                    recordings.append(recording)
                    pending += recording.sources
                    sources |= recording.sources
        if not recordings or not all(recording.is_complete for recording in recordings):
            return None
        return CastExtent(
            frozenset(source for source in sources if source.kind != "assumed"),
            frozenset(site for recording in recordings for site in recording.sites),
            frozenset(call for recording in recordings for call in _backward_calls(recording)),
            frozenset(site for recording in recordings for site in recording.refusals),
        )

    def is_trained_in(self, origin: Origin) -> bool:
        runs = (each for each in self.recordings if any(_overlap(origin, source) for source in each.sources))
        return any(map(_backward_calls, runs))

    def auditor(self, edits: Sequence[TextEdit], torch_version: tuple[int, int] | None) -> Auditor:
        return Auditor(self._workspace, self._index, edits, torch_version, self._pause)

    @property
    def _proofs(self) -> list[Recording]:
        """The runs that show how the code is used. A test or example in fp32 shows only one of the ways."""
        return [each for each in self.recordings if each.sources or each not in self._demonstrations]

    def _written_as(self, names: Collection[str]) -> Iterator[ast.expr]:
        return written_as(self._module, names)

    def _observations(self, node: ast.expr) -> list[Observation]:
        return [
            observation for recording in self._recordings_at(node) for observation in self._seen_by(recording, node)
        ]

    def _seen_by(self, recording: Recording, node: ast.expr) -> list[Observation]:
        return recording.observations.get(self._module.path, {}).get(span_of(node), [])

    def _recordings_of_callee(self, call: ast.Call) -> Iterator[Recording]:
        yield from self.recordings
        if not self._is_draft:
            if call not in self._looked_up:
                self._looked_up[call] = look_up_callee(self._workspace, self._module, call, self._pause)
            recording, is_settled = self._looked_up[call]
            if is_settled:
                yield recording
                return
        if self._assume_fp16 or not any(self._seen_by(recording, call) for recording in self._proofs):
            yield from self._recordings_at(call)

    def _recordings_at(self, node: ast.expr) -> Iterator[Recording]:
        def have_seen(recordings: list[Recording]) -> bool:
            return any(self._seen_by(recording, node) for recording in recordings)

        yield from self.recordings
        function = self._module.function_of(node)
        entry = EntryPoint(self._module.path, function.lineno if function else 0)
        in_16_bits = (recording for recording in self.recordings if recording.sources or recording.has_bf16)
        tensors = (seen.tensor for recording in in_16_bits for seen in self._seen_by(recording, node))
        is_settled = any(tensor.dtype != "unknown" or tensor.origin for tensor in tensors)
        supposed = self._supposed(node, function) if function and not is_settled else []
        yield from supposed
        if any(seen.tensor.dtype == "fp16" for recording in supposed for seen in self._seen_by(recording, node)):
            return
        proofs = self._proofs
        whole = (each for each in proofs if each.is_complete and (each.sources or not each.is_of_library))
        is_dead = any(entry in recording.reached for recording in whole)
        if (have_seen(proofs) or is_dead) and not self._assume_fp16:
            return
        local = [self._follow(caller.lineno) for caller in callers_of(self._module, function)] if function else []
        yield from local
        if not have_seen(local):
            yield self._follow(entry.line)

    def _supposed(self, node: ast.expr, function: FunctionNode) -> list[Recording]:
        """Returns what the models out of view would make of an expression, each from the farthest start that knows."""
        found: list[Recording] = []
        for model, groups in self._candidates.plans(function):
            for starts in groups:
                recordings = [self._suppose(model, start) for start in starts]
                dtypes = {seen.tensor.dtype for each in recordings for seen in self._seen_by(each, node)}
                if dtypes - {"unknown"}:
                    found += recordings
                    break
        return found

    def _suppose(self, model: UnseenModel, start: Start) -> Recording:
        key = model, start.module.path, start.definitions[-1].lineno, *start[2:]
        return self._once(key, lambda: follow_supposed(self._workspace, start, model, self._module.path, self._pause))

    def _follow(self, line: int) -> Recording:
        def follow() -> Recording:
            definitions = definitions_at(self._module, line) or []
            return follow_locally(
                self._workspace, self._module, definitions, self._assume_fp16, self._pause, self._is_draft
            )

        return self._once(line, follow)

    def _once(self, key: object, follow: Callable[[], Recording]) -> Recording:
        if key not in self._local:
            self._local[key] = self._followed[key] = self._followed.get(key) or follow()
        return self._local[key]


def _risk(observation: Observation) -> tuple[int, bool, bool]:
    """Returns a sort key. A real cast explains more than an assumed one, and a direct one more than a distant one."""
    tensor = observation.tensor
    return RISK[tensor.dtype], not (tensor.origin and tensor.origin.kind == "assumed"), bool(tensor.casts)


def _risk_of_way(way: Evaluated) -> tuple[bool, bool, int]:
    """Returns a sort key that puts what is known to be in 16 bits before what only may be."""
    tensors = (way.result, *way.operands)
    is_bf16 = any(bf16_origin(tensor.dtype, tensor.origin) for tensor in tensors)
    return any(tensor.dtype == "fp16" for tensor in tensors), is_bf16, RISK[way.result.dtype]


def _evaluation(node: ast.expr, way: Evaluated) -> Evaluation:
    operands = tuple(precision_of(tensor, way.call_context) for tensor in way.operands)
    result = precision_of(way.result, way.call_context)
    return Evaluation(way.name, node, operands, result, way.is_in_place, way.records_gradients, way.refused_by)


def _backward_calls(recording: Recording) -> list[Place]:
    """Returns the backward calls that pass through fp16. Where fp16 parameters are updated, all do."""
    updates_fp16 = any(use.name.startswith("torch.optim.") and use.weights.dtype == "fp16" for use in recording.uses)
    return [call for call, is_from_fp16 in recording.backward_calls.items() if is_from_fp16 or updates_fp16]


def _overlap(one: Origin, other: Origin) -> bool:
    return one.place == other.place or (bool(one.chosen and other.chosen and one.chosen.place == other.chosen.place))
