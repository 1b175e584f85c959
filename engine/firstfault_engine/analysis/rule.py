"""What a lint rule is, and what it is given to work with."""

import ast
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from firstfault_engine.analysis.features import Feature
from firstfault_engine.analysis.flow.auditing import Auditor
from firstfault_engine.analysis.flow.entry_points import definitions_at
from firstfault_engine.analysis.flow.results import FlowResults
from firstfault_engine.analysis.layout import is_test, side_folder
from firstfault_engine.analysis.module import FunctionNode, Located, Module, statements
from firstfault_engine.analysis.precision import CastExtent, Evaluation, LayerUse, Origin, Place, Precision
from firstfault_engine.analysis.suites import is_in_suite
from firstfault_engine.analysis.suppression import is_silenced
from firstfault_engine.analysis.versions.releases import Release
from firstfault_engine.analysis.workspace import Workspace
from firstfault_engine.model.findings import Finding, Fix, Offer, Related, Severity, TextEdit, WithheldFix

MAX_RELATED_CALLS = 4


@dataclass(frozen=True)
class Rule:
    name: str
    summary: str  # one line
    explanation: str  # Markdown: what is flagged, why it hurts, what the fixes change
    bad: str  # a whole program that the rule warns of
    good: str  # the same program, cured
    check: Callable[["Context"], None]
    needles: tuple[str, ...] = ()  # if given, a file that holds none of these strings is not checked
    needs_16_bits: bool = False  # where none are seen, it gives at most hints
    flags_set_up: bool = False  # its findings are where a model or optimizer is made, not where it computes
    bf16_harms: bool = False  # bf16 gives a warning too, and not only fp16


class WantedFixes(NamedTuple):
    """The fixes that are built. One that changes dtypes can take longer than the whole check."""

    of: Callable[[Finding], bool] = lambda _: True
    only_safe: bool = False  # the rest may be left out


ALL_FIXES = WantedFixes()
NO_FIXES = WantedFixes(lambda _: False)


class Context:
    """One rule's view of one file. Match the pattern first and ask afterwards: an answer may take following code."""

    def __init__(
        self, rule: Rule, module: Module, flow: FlowResults, workspace: Workspace, results_of: "ResultsOf"
    ) -> None:
        self.module = module
        self.findings: list[Finding] = []
        self.wanted_fixes = ALL_FIXES
        self.judges_16_bits = True  # not where that could give only hints, which nobody would see
        self._rule = rule
        self._flow = flow
        self._workspace = workspace
        self._results_of = results_of

    @cached_property
    def torch_version(self) -> Release | None:
        """The oldest torch that this file has to run on: the lower of the installed and the pinned one, if known."""
        return self._workspace.torch_version(self.module.path)

    @property
    def is_test(self) -> bool:
        """Whether this is a file of tests."""
        return is_test(self.module.path, self._workspace.project)

    @property
    def is_side_code(self) -> bool:
        """Whether this file is in an example, a side project or a vendored package."""
        return side_folder(self.module.path, self._workspace.project) is not None

    def project_uses(self, *features: Feature) -> str | None:
        """Returns the name of a file of the project that uses one of these features.

        Ask only for a fix: it reads them all.
        """
        path = next(filter(None, map(self._workspace.features.first_user, features)), None)
        return path.name if path else None

    def runs_hold(self, pattern: re.Pattern[str], *parts: str) -> bool:
        """Whether the files on the runs through this one hold a pattern. Any file counts if no script brings fp16.

        Each match holds one of `parts`. Ask only for a finding: it may read every file.
        """
        mentions, paths = self._workspace.mentions, self.files_on_runs
        if all(recording.is_of_library for recording in self._flow.recordings if recording.sources):
            paths = [path for part in parts for path in mentions.watched_files_with(part)]
        return any(pattern.search(mentions.text(path)) for path in paths)

    def is_written_elsewhere(self, owner: ast.ClassDef, attribute: str) -> bool:
        """Whether code outside the class may change this attribute of it. Ask only for a fix: it reads every file."""
        return self._workspace.attribute_writes.is_written(owner.name, attribute)

    @property
    def meets_16_bits(self) -> bool:
        """Whether any run may bring 16 bits to this file. If not, it can get only hints. Asking follows no code."""
        return self._flow.meets_16_bits

    def precision(self, node: ast.expr) -> Precision:
        """Returns the precision of an expression's value. The target of `x += y` stands for the result."""
        return self._flow.precision(node)

    def operations(self, *names: str, where: Callable[[ast.expr], object] | None = None) -> list[Evaluation]:
        """Returns each way in which this file evaluates the operations with these names, however they are spelled.

        They come in source order, and for one node the riskiest first. Code that no run reaches is followed for each
        candidate, which is the costly part: `where` picks the nodes that are worth it.
        """
        return self._flow.operations(names, where)

    def node_at(self, place: Place) -> ast.expr | None:
        """Returns the expression at a place, if that is in this file."""
        return self.module.expression_at(place.span) if place.path == self.module.path else None

    def constants(self, node: ast.expr) -> tuple[object, ...]:
        """Returns the numbers, texts and truth values that an expression is known to be able to have."""
        return self._flow.constants(node)

    def callee(self, call: ast.Call) -> str | None:
        """Returns the library's name for what is called: "torch.nn.Softmax" for `self.attend(x)`."""
        found = self.module.qualified(call.func)
        if found and found.partition(".")[0] in ("torch", "numpy", "math", "einops"):
            return found
        followed = self._flow.callee(call)
        return followed if isinstance(followed, str) else found

    def definition(self, call: ast.Call) -> tuple[Module, FunctionNode] | None:
        """Returns the project's function or method that is called; for a module, its `forward`."""
        entry = self._flow.callee(call)
        if entry is None or isinstance(entry, str) or not (module := self.module_at(entry.path)):
            return None
        definitions = definitions_at(module, entry.line)
        return (module, definitions[-1]) if definitions and isinstance(definitions[-1], FunctionNode) else None

    def methods_named(self, name: str) -> Iterator[tuple[Module, FunctionNode]]:
        """Yields the project's methods of this name, for a call whose object is out of view. It reads every file."""
        paths = (path for path in self._workspace.mentions.watched_files_with(f"def {name}(") if path.suffix == ".py")
        for module in filter(None, map(self.module_at, paths)):
            members = (member for owner in module.nodes(ast.ClassDef) for member in owner.body)
            yield from ((module, each) for each in members if isinstance(each, FunctionNode) and each.name == name)

    def callers(self, function: FunctionNode) -> list[Place]:
        """Returns the calls, in any file, by which the project's runs enter a function of this one."""
        return self._flow.callers(function)

    @property
    def files_on_runs(self) -> list[Path]:
        """This file, and the others that the runs through it read."""
        return sorted({self.module.path, *(path for recording in self._flow.recordings for path in recording.read)})

    def is_switched_off(self, node: ast.AST) -> bool:
        """Whether every way to a node passes a branch that none of the project's settings selects."""
        return self._flow.is_switched_off(node)

    def is_passed_by(self, node: ast.AST) -> bool:
        """Whether a run is seen to take the other branch than a node's, or does so unless an option is given."""
        return self._flow.is_passed_by(node)

    def is_trained_in(self, origin: Origin) -> bool:
        """Whether a run that makes this cast also takes gradients through fp16."""
        return self._flow.is_trained_in(origin)

    def is_rank(self, node: ast.expr) -> bool:
        """Whether a value comes from `get_rank`, the launcher's environment or `spawn`."""
        return self._flow.is_rank(node)

    @property
    def is_wrapped_anywhere(self) -> bool:
        """Whether a run through this file hands any model to DDP or FSDP."""
        return any(recording.wrapped for recording in self._flow.recordings)

    def wrapped_at(self, node: ast.expr) -> Place | None:
        """Returns where DDP or FSDP takes this module, or the module that this is a parameter of."""
        return self._flow.wrapped_at(node)

    def uses(self, made_by: list[ast.Call]) -> list[LayerUse]:
        """Returns where libraries' layers, models and optimizers meet fp16, on the runs that pass through this file.

        Under `--assume-fp16`, the classes around the calls in `made_by` are run as well.
        """
        return self._flow.uses(made_by)

    def extent(self, origin: Origin) -> CastExtent | None:
        return self._flow.extent(origin)

    def auditor(self, edits: list[TextEdit]) -> Auditor:
        """Finds the uses of tensors that these edits would break, by the dtypes that they change."""
        return self._flow.auditor(edits, self.torch_version)

    def module_at(self, path: Path) -> Module | None:
        """Returns another file's module, as it is now. None if it does not parse."""
        self._flow.files_consulted.add(path)
        return self.module if path == self.module.path else self._workspace.parsed(path).module

    def at(self, path: Path) -> "Context | None":
        """Returns the same rule's view of another file, for a fix that reaches it."""
        if path == self.module.path:
            return self
        if (module := self.module_at(path)) is None:
            return None
        flow = self._results_of(module)
        flow.files_consulted = self._flow.files_consulted
        return Context(self._rule, module, flow, self._workspace, self._results_of)

    def related(self, place: Place, message: str) -> Related:
        module = self._workspace.last_good_module(place.path) if place.path.suffix == ".ipynb" else None
        line, _, cell = module.position(module.offset(place.span[0], 0)) if module else (place.span[0], 1, None)
        return Related(path=str(place.path), line=line, message=message, cell=cell)

    def report(
        self,
        node: Located,
        message: str,
        precision: Precision | None = None,
        fixes: Iterable[Offer] = (),
        related: Iterable[Related] = (),
        severity: Severity | None = None,
        bf16_harms: bool | None = None,
    ) -> None:
        """Adds a finding: a warning if fp16 reaches the value, a hint if its precision is unknown, and else nothing.

        Where bf16 harms, which the rule says unless `bf16_harms` does, bf16 gives a warning as well.
        With no precision it is a warning. `fixes` is iterated only if there is a finding, and its fixes are wanted.
        """
        module = self.module
        bf16_harms = self._rule.bf16_harms if bf16_harms is None else bf16_harms
        if precision and bf16_harms and precision.can_be_bf16 and precision.dtype != "fp16":
            precision = precision._replace(dtype="bf16", origin=precision.bf16)
        elif precision and not precision.is_at_risk:
            return
        if is_silenced(module, node, self._rule.name):
            return
        start, end = module.position(module.start(node)), module.position(module.end(node))
        if any((found.line, found.column, found.cell) == start for found in self.findings):
            return
        severity = severity or ("hint" if precision and precision.dtype == "unknown" else "warning")
        if severity == "warning" and self._is_beside_the_runs(node, precision.origin if precision else None):
            severity = "hint"
        finding = Finding(
            rule=self._rule.name,
            severity=severity,
            path=str(module.path),
            line=start.line,
            column=start.column,
            end_line=end.line,
            end_column=end.column,
            message=message,
            related=[*(self._trail(precision) if precision else ()), *related],
            cell=start.cell,
        )
        if self.wanted_fixes.of(finding):
            offers = list(map(self._unless_excluded, fixes))
            finding.fixes = [offer for offer in offers if isinstance(offer, Fix)]
            finding.withheld = list(_worth_explaining(offers))
        self.findings.append(finding)

    def _is_beside_the_runs(self, node: ast.AST, origin: Origin | None) -> bool:
        if is_in_suite(self._workspace, self.module.path, self._flow.files_consulted):
            return True
        return self._flow.is_unused(node, origin) or (origin is not None and self.is_switched_off(node))

    def _unless_excluded(self, offer: Offer) -> Offer:
        """Withholds a fix that would change an excluded file, unless the user has named excluded code."""
        others = {Path(edit.path) for edit in offer.edits} - {self.module.path} if isinstance(offer, Fix) else set()
        excluded = sorted(filter(self._workspace.is_excluded, others))
        if offer and excluded and not self._workspace.is_excluded(self.module.path):
            name = excluded[0].relative_to(self._workspace.project).as_posix()
            return WithheldFix(title=offer.title, reason=f"it would change {name}, which is excluded")
        return offer

    def _trail(self, precision: Precision) -> Iterator[Related]:
        if precision.origin is None:
            return
        steps: dict[tuple[Path, int], tuple[Place, str]] = {}
        origin: Origin | None = precision.origin
        while origin:
            steps.setdefault((origin.place.path, origin.place.span[0]), (origin.place, origin.message))
            origin = origin.chosen
        callers: dict[tuple[Path, str], Place] = {}
        for call in reversed(precision.calls):
            if len(callers) < MAX_RELATED_CALLS:
                callers.setdefault((call.path, self._function_at(call)), call)
        for (path, name), call in reversed(callers.items()):
            steps.setdefault((path, call.span[0]), (call, f"called from {name or 'here'}"))
        yield from (self.related(place, message) for place, message in steps.values())

    def _function_at(self, place: Place) -> str:
        """Returns the dotted name of the function around a place; at a file's top level, nothing."""
        module = self.module if place.path == self.module.path else self._workspace.last_good_module(place.path)
        line = place.span[0]
        around = [node for node in module.tree.body if node.lineno <= line <= (node.end_lineno or 0)] if module else []
        return ".".join(
            node.name
            for node in statements(around)
            if isinstance(node, FunctionNode | ast.ClassDef) and node.lineno <= line <= (node.end_lineno or 0)
        )


def _worth_explaining(offers: list[Offer]) -> Iterator[WithheldFix]:
    """The withheld fixes that a reader would miss: none that ranks below a safe one on offer."""
    for offer in offers:
        if isinstance(offer, WithheldFix):
            yield offer
        elif offer and offer.safety == "safe":
            return


ResultsOf = Callable[[Module], FlowResults]
