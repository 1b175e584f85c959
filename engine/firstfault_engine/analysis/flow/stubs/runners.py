"""Models the runners of other libraries, which put a model under autocast if an argument or a configuration asks."""

import re
from collections.abc import Iterator

from firstfault_engine.analysis.flow.core.state import Call, State
from firstfault_engine.analysis.flow.core.values import Const, DictValue, DType, ListValue, Unknown, Value, options
from firstfault_engine.analysis.flow.stubs import unseen
from firstfault_engine.analysis.flow.stubs.autocast import switch_on
from firstfault_engine.analysis.flow.stubs.choices import chosen, modules_in, switched_on
from firstfault_engine.analysis.flow.stubs.configuration import as_constant, project_configuration
from firstfault_engine.analysis.flow.stubs.dtypes import as_dtype
from firstfault_engine.analysis.flow.stubs.wrappers import put_under_autocast
from firstfault_engine.analysis.precision import Place

_AMP_WRAPPER = re.compile(r"""(?m)^[^#\n]*\btype\W{1,5}AmpOptimWrapper""")
_FP16_SECTION = re.compile(r"(?m)^fp16 = dict\(")
_MM_TRAINER = re.compile(r"mm\w+\.apis\.(?:\w+\.)?train_\w+")
_RUNNER = re.compile(r"(?i)trainer$|evaluator$|runner$|^fit$|^train$")
_SWITCHES = ("amp", "use_amp", "amp_mode", "fp16", "use_fp16")


def note_runner(state: State, library: str, call: Call) -> None:
    """Notes that a runner trains a model under autocast, if the project switches that on."""
    if state.is_local or state.audit:
        return
    if call.keywords and _RUNNER.search(library.rpartition(".")[2]) and (dtype := _requested(state, call)):
        for given in _handed((*call.args, *call.keywords.values()), depth=2):
            if modules_in(given) or given is call.get(None, "model", "network") or given in unseen.models_in(call):
                put_under_autocast(state, given, dtype, call.node)
    switch = None
    if library.startswith("detectron2.") and library.endswith(".DefaultTrainer"):
        settings = project_configuration(state).settings_named("ENABLED", state.entry_path)
        switch = next((as_constant(s) for s in settings if s.keys[-2:-1] == ("AMP",) and s.value is True), None)
    elif library.startswith("mmengine.") and library.endswith(".Runner.from_cfg"):
        switch = _written(state, "AmpOptimWrapper", _AMP_WRAPPER)
    elif library.startswith("mm") and _MM_TRAINER.fullmatch(library):
        switch = _written(state, "fp16 = dict(", _FP16_SECTION)
    elif library.startswith("mmcv.") and library.endswith("Fp16OptimizerHook"):
        switch = Const(True)
    if switch:
        unseen.note(state, switch_on(state, chosen(state, switch, call.node), call.node), call.node)


def _requested(state: State, call: Call) -> DType | None:
    """Returns the 16 bits that a runner's arguments can ask for, as `amp=True` and `precision="amp_fp16"` do."""
    for option in options(call.get(None, "precision", "mixed_precision") or Unknown()):
        if type(option) is Const and "16" in str(option.value):
            return chosen(state, option, call.node, "bf16" if "bf" in str(option.value) else "fp16")
    switch = call.get(None, *_SWITCHES)
    return switched_on(state, switch, call.node, "bf16" if _names_bf16(state, call) else "fp16") if switch else None


def _names_bf16(state: State, call: Call) -> bool:
    """Whether the switch has a dtype beside it that is bf16, as in `amp_dtype=` or `amp_kwargs={"dtype": ...}`."""
    given = call.get(None, "amp_dtype", "autocast_dtype", "amp_kwargs", "autocast_kwargs")
    dtype = as_dtype(state, given.entries.get("dtype") if type(given) is DictValue else given, call.node)
    return dtype is not None and dtype.dtype == "bf16"


def _handed(values: tuple[Value, ...], depth: int) -> Iterator[Value]:
    for value in values:
        if type(value) is ListValue and depth:
            yield from _handed(tuple(value.items), depth - 1)
        else:
            yield value


def _written(state: State, word: str, request: re.Pattern[str]) -> Const | None:
    """Returns where a script or a configuration in Python asks for mixed precision."""
    mentions = state.workspace.mentions
    for path in mentions.watched_files_with(word):
        if found := request.search(text := mentions.text(path)):
            state.recording.read.add(path)
            line = text.count("\n", 0, found.end()) + 1
            return Const(True, Place(path, (line, 0, line, 0)))
    return None
