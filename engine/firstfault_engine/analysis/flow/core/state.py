"""The interpreter's state, and how it forks at a branch and comes together again."""

import ast
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from firstfault_engine.analysis.flow.core.cooperative import Pause, never_pause
from firstfault_engine.analysis.flow.core.ledger import Audit
from firstfault_engine.analysis.flow.core.recording import CallContext, Observation, Recording
from firstfault_engine.analysis.flow.core.values import (
    FP32,
    WEIGHTS,
    Autocast,
    Class,
    Const,
    DType,
    Function,
    Import,
    Instance,
    Library,
    OneOf,
    Scope,
    Switches,
    Value,
    join,
)
from firstfault_engine.analysis.module import Located, Module, Span, span_of
from firstfault_engine.analysis.precision import CallSite, DTypeName, Origin, OriginKind, Place
from firstfault_engine.analysis.workspace import Workspace

MAX_STEPS = 200_000  # expressions evaluated from one entry point; a large model takes about 20,000
MAX_STEPS_WITHOUT_FP16 = 12_000
MAX_FILES_WITHOUT_FP16 = 16
MAX_SECONDS = 10  # of CPU time for one entry point, whatever its steps are like
INFRASTRUCTURE_CHARACTERS = 30_000
_STEPS_PER_CHECK = 500

NO_GRADIENTS = ("no_grad", "inference_mode")

Exit = Literal["return", "raise", "loop"] | None  # how a block ends; None if it runs through
Store = dict[Any, Value]
Write = tuple[Store, Any, Value]
Changes = dict[tuple[int, Any], Write]


class OutOfSteps(Exception):
    pass


class Cycles(list[Store | list[Any]]):
    """The containers through which a run's values refer to themselves. They are emptied when the run is let go.

    Otherwise each syntax tree that it saw would wait for the cycle collector, which then has to walk all of it.
    """

    def __del__(self) -> None:
        for container in self:
            container.clear()


class Call(NamedTuple):
    node: ast.expr | None  # None for a call that a library makes, or that the interpreter supposes
    args: Sequence[Value] = ()
    keywords: dict[str, Value] = {}  # never changed
    is_open: bool = False  # it may pass more than these

    def get(self, position: int | None, *names: str) -> Value | None:
        if position is not None and position < len(self.args):
            return self.args[position]
        return next((self.keywords[name] for name in names if name in self.keywords), None)


class Modes(NamedTuple):
    """What context managers switch."""

    autocast: Autocast | None
    default_dtype: Value
    records_gradients: bool
    last_switch: object

    def switches_since(self, earlier: "Modes") -> Switches:
        is_untouched = self.autocast is earlier.autocast and self.last_switch is earlier.last_switch
        return Switches(
            None if is_untouched else self.autocast or Autocast(None),
            None if self.default_dtype == earlier.default_dtype else self.default_dtype,
            earlier.records_gradients and not self.records_gradients,
        )


class Repeat(NamedTuple):
    """A call whose result can stand for that of another with the same set-up."""

    set_up: set[object]
    mentions: int  # of 16 bits, by its end
    result: Value


@dataclass(slots=True)
class Frame:
    scope: Scope
    call_context: CallContext
    function: Function | None = None
    caller: "Frame | None" = None
    results: list[Value] = field(default_factory=list)
    yields: list[Value] = field(default_factory=list)
    modes_at_yields: tuple[Modes, ...] = ()
    early_exits: list[tuple[Exit, Changes]] = field(default_factory=list)
    has_cast: bool = False
    observations: dict[Span, list[Observation]] | None = None  # the recording's, for this file
    is_recorded: bool = True


class State(ABC):
    """The state of a run from one entry point. The abstract methods let the interpreter's parts call one another."""

    def __init__(self, workspace: Workspace, scope: Scope, recording: Recording) -> None:
        self.workspace = workspace
        self.recording = recording
        self.entry_path = scope.module.path
        self.frame = Frame(scope, CallContext(None, (), False))
        self.globals: dict[Path, Scope] = {self.entry_path: scope}
        self.executed: set[ast.AST] = set()  # the top-level statements that have had their turn
        self.imported: dict[Import, Value] = {}
        self.searched: set[tuple[Scope, str]] = set()  # names looked for in star imports
        self.instances: list[Instance] = []
        self.running: list[tuple[Instance, CallSite]] = []  # the modules being called, outermost first
        self.halved: list[Instance] = []  # the modules that a cast to fp16 was applied to
        self.has_lost_track = False  # something unknown was called inside a module, perhaps one of its submodules
        self.cut_short: dict[Instance, Autocast] = {}  # the modules in which a call under autocast was left out
        self.results_of_modules: dict[object, Value] = {}
        self.process: Store = {WEIGHTS: FP32}  # torch's default dtype, and other state of the whole process
        self.autocast: Autocast | None = None
        self.last_switch: object = None  # new each time that autocast is switched, even from off to off
        self.supposed_weights: DType | None = None  # what the unseen user of a class casts it to
        self.supposed_model: DType | None = None  # the 16 bits of the model out of view that it may be a part of
        self.supposed_inputs: DType | None = None  # what the unseen caller of the entry point hands it
        self.is_local = False  # it looks at one definition alone, with no caller in view
        self.asked_file: Path | None = None  # the only one whose values are recorded, if the run is for one
        self.is_draft = False  # it reads no new file, and if it is local it goes less deep
        self.audit: Audit | None = None  # set if it notes what each use demands of its dtypes
        self.supposed_training: bool | None = None  # the mode of every module, if only one is supposed
        self.records_gradients = True
        self.has_left_the_cpu = False
        self.decorators: dict[ast.AST, list[Value]] = {}
        self.step_budget = (
            MAX_STEPS  # after this many steps, only calls that are handed something of torch are followed
        )
        self.is_library = False  # it starts in a package, where it gives up early unless it meets fp16
        self.pause: Pause = never_pause  # gives way to other work
        self.call_counts: Counter[tuple[ast.AST, bool]] = Counter()  # of each function, with fp16 and without
        self.effects = 0  # grows when a tensor or object is met, or more than a function's own variables is changed
        self.settings_version = 0  # grows when such a change is to a constant or dtype, or is undone
        self.glue: dict[object, tuple[int, int, Value]] = {}  # for calls without effects: times, steps and result
        self.repeats: dict[object, Repeat] = {}  # the last costly call of each function
        self.cycles = Cycles([scope.names])
        self.steps = 0
        self._next_check = _STEPS_PER_CHECK
        self._deadline = time.thread_time() + MAX_SECONDS
        self.flags: Store = {}  # what the branches taken so far say of unknown conditions
        self.fp16_mentions = self.bf16_mentions = 0
        self.avoids_fp16_branches = False
        self.has_left_out_a_branch = False
        self._undo_log: list[tuple[Store, Any, Value | None]] | None = None

    @abstractmethod
    def evaluate(self, node: ast.expr) -> Value: ...

    @abstractmethod
    def execute(self, body: Sequence[ast.stmt]) -> Exit: ...

    @abstractmethod
    def call(self, callee: Value, arguments: Call) -> Value: ...

    @abstractmethod
    def attribute(self, value: Value, name: str, node: ast.expr | None = None) -> Value: ...

    @abstractmethod
    def method(self, value: Value, name: str, node: ast.expr | None = None) -> Value: ...

    @abstractmethod
    def resolve(self, value: Value) -> Value: ...

    @abstractmethod
    def lineage(self, kind: Class) -> list[Class | Library]: ...

    @abstractmethod
    def suppose_instance(self, kind: Class) -> Instance: ...

    @abstractmethod
    def assign(self, target: ast.expr, value: Value) -> None: ...

    @property
    def has_met_fp16(self) -> bool:
        return bool(self.halved or self.recording.sources or self.recording.has_bf16)

    @property
    def modes(self) -> Modes:
        return Modes(self.autocast, self.process[WEIGHTS], self.records_gradients, self.last_switch)

    def is_infrastructure(self, module: Module) -> bool:
        """Whether it is another, large file of a library, such as the base of all its models.

        Following it far shows nothing.
        """
        is_large = len(module.text) > INFRASTRUCTURE_CHARACTERS
        return is_large and self.is_library and not self.halved and module.path != self.entry_path

    def start_over(self, recording: Recording, pause: Pause) -> None:
        """Goes on from this state for a draft, with a new recording and a new budget, outside any branch."""
        self.recording, self.pause, self._undo_log, self.is_draft = recording, pause, None, True
        self.steps, self._next_check = 0, _STEPS_PER_CHECK
        self._deadline = time.thread_time() + MAX_SECONDS

    def spend(self, steps: int = 1) -> None:
        self.steps += steps
        if self.steps > self._next_check:
            self._next_check = self.steps + _STEPS_PER_CHECK
            limit = MAX_STEPS_WITHOUT_FP16 if self.is_library and not self.has_met_fp16 else MAX_STEPS
            if self.steps > limit or time.thread_time() > self._deadline:
                raise OutOfSteps
            self.pause()

    def write(self, store: Store, key: Any, value: Value) -> None:
        """Sets `store[key]`. Every change goes through here, so that a branch can be undone."""
        if self._undo_log is not None:
            self._undo_log.append((store, key, store.get(key)))
        store[key] = value
        if store is not self.frame.scope.names and store is not self.flags:
            self.effects += 1
            self.settings_version += type(value) in (Const, DType, OneOf)

    def attempt(self, branch: Callable[[], Exit]) -> tuple[Exit, Changes]:
        """Runs a branch, undoes it, and gives what it changed."""
        outer, version = self._undo_log, self.settings_version
        undo_log = self._undo_log = []
        try:
            ending = branch()
        finally:
            self._undo_log = outer
        self.settings_version += self.settings_version != version
        self.spend(len(undo_log) // 4)
        if not undo_log:
            return ending, {}
        changes = {(id(store), key): (store, key, store[key]) for store, key, _ in undo_log}
        for store, key, old in reversed(undo_log):
            if old is None:
                del store[key]
            else:
                store[key] = old
        return ending, changes

    def merge(self, outcomes: Sequence[Changes]) -> None:
        """Goes on from a state that can be any of these."""
        for slot, (store, key, _) in {slot: write for changes in outcomes for slot, write in changes.items()}.items():
            old = store.get(key)
            values = [changes[slot][2] if slot in changes else old for changes in outcomes]
            if store is self.flags and any(value != values[0] for value in values):
                continue
            merged = None
            for value in values:
                if value is not None:
                    merged = value if merged is None else join(merged, value)
            if merged is not None:
                self.write(store, key, merged)

    def outside_branches(self, action: Callable[[], object]) -> None:
        """Runs what happens once whichever branch is taken, such as a module's own statements."""
        saved = self._undo_log, self.autocast, self.running, self.supposed_weights, self.frame
        self._undo_log, self.autocast, self.running, self.supposed_weights = None, None, [], None
        try:
            action()
        finally:
            self._undo_log, self.autocast, self.running, self.supposed_weights, self.frame = saved

    def set_autocast(self, autocast: Autocast | None) -> None:
        self.autocast = autocast
        origin = autocast.origin if autocast and autocast.dtype == "fp16" else None
        self.frame.call_context = self.frame.call_context._replace(autocast=origin)

    def place(self, node: Located | None) -> Place:
        """Returns where a node of the running function is; without one, the nearest call that is in view."""
        if node is not None:
            return tuple.__new__(Place, (self.frame.scope.module.path, span_of(node)))  # twice as quick
        calls = self.frame.call_context.calls
        return calls[-1] if calls else Place(self.entry_path, (1, 0, 1, 0))

    def site(self, node: ast.expr | None) -> CallSite:
        return () if node is None else (*self.frame.call_context.calls, self.place(node))

    def origin(self, kind: OriginKind, node: ast.expr | None, message: str, chosen: Origin | None = None) -> Origin:
        self.fp16_mentions += 1
        return Origin(kind, self.place(node), message, chosen, self.frame.call_context.calls)

    def bf16_origin(
        self, kind: OriginKind, node: ast.expr | None, message: str, chosen: Origin | None = None
    ) -> Origin | None:
        """Returns a step by which bf16 arrives. An audit needs none."""
        calls = self.frame.call_context.calls
        self.bf16_mentions += 1
        self.recording.has_bf16 |= kind not in ("dtype", "tensor")
        return None if self.audit else Origin(kind, self.place(node), message, chosen, calls, is_bf16=True)

    def mention(self, dtype: DTypeName) -> None:
        """Counts a mention of bf16 in an audit, where the branches that bring it in belong together."""
        self.fp16_mentions += dtype == "bf16" and self.audit is not None

    def new_instance(self, node: Located | None, library: str, is_module: bool, kind: Class | None = None) -> Instance:
        instance = Instance(len(self.instances), self.place(node), kind, library, is_module)
        self.instances.append(instance)
        self.cycles.append(instance.attributes)
        if is_module:
            instance.attributes[WEIGHTS] = self.supposed_weights or self.process[WEIGHTS]
        return instance
