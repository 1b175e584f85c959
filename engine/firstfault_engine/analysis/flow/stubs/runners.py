"""Models the runners of detectron2 and mmengine, which build a model from a registry and choose its precision."""

import re

from firstfault_engine.analysis.flow.core.state import Call, State
from firstfault_engine.analysis.flow.core.values import Const
from firstfault_engine.analysis.flow.stubs import unseen
from firstfault_engine.analysis.flow.stubs.autocast import switch_on
from firstfault_engine.analysis.flow.stubs.choices import chosen
from firstfault_engine.analysis.flow.stubs.configuration import as_constant, project_configuration
from firstfault_engine.analysis.precision import Place

_AMP_WRAPPER = re.compile(r"""(?m)^[^#\n]*\btype\W{1,5}AmpOptimWrapper""")


def note_runner(state: State, library: str, call: Call) -> None:
    """Notes that a runner trains a model out of view under autocast, if the project switches that on."""
    if state.is_local or state.audit:
        return
    switch = None
    if library.startswith("detectron2.") and library.endswith(".DefaultTrainer"):
        settings = project_configuration(state).settings_named("ENABLED", state.entry_path)
        switch = next((as_constant(s) for s in settings if s.keys[-2:-1] == ("AMP",) and s.value is True), None)
    elif library.startswith("mmengine.") and library.endswith(".Runner.from_cfg"):
        switch = _amp_wrapper(state)
    if switch:
        unseen.note(state, switch_on(state, chosen(state, switch, call.node), call.node), call.node)


def _amp_wrapper(state: State) -> Const | None:
    """Returns where a script or a configuration in Python asks for mmengine's mixed precision."""
    mentions = state.workspace.mentions
    for path in mentions.files_with("AmpOptimWrapper"):
        if found := _AMP_WRAPPER.search(text := mentions.text(path)):
            state.recording.read.add(path)
            line = text.count("\n", 0, found.end()) + 1
            return Const(True, Place(path, (line, 0, line, 0)))
    return None
