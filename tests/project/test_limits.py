"""The table of limits in the manual gives the numbers that the code uses."""

import re
from pathlib import Path
from pkgutil import resolve_name

PAGE = Path(__file__).parents[2] / "docs/limits.md"
PREFIXES = {"kB": 1, "KB": 1, "MB": 2, "GB": 3}

# The constants of each row, in the table's order.
ROWS = [
    ["readers.text.block:MAX_LINE_BYTES"],
    ["readers.text.prefilter:MAX_REPEATS"],
    ["privacy.wrapped_values:REACH"],
    ["model.traceback:CHAIN_ENDS"],
    ["diagnosis.quoting:MAX_TRACEBACK_LINES"],
    [
        "diagnosis.excerpt.selection:MAX_EXCERPT",
        "firstfault.render.brief.report:MAX_CHARACTERS",
        "firstfault.tools.results:MAX_LISTED",
    ],
    ["model.ranks:MAX_WORLD_SIZE"],
    ["readers.text.budget:MAX_KEPT_BYTES", "firstfault.api.follow.watch:MAX_WATCH_BYTES"],
    ["readers.files.folders:MAX_FILES", "readers.files.folders:MAX_ENTRIES"],
    ["readers.files.streams:MAX_UNPACKED_BYTES"],
    ["readers.files.streams:MAX_NESTING"],
    ["readers.files.archives:MAX_MEMBERS"],
    ["readers.files.streams:MAX_HELD_BYTES"],
    ["readers.files.members:SMALL_ARCHIVE_BYTES", "readers.files.members:MAX_OTHER_MEMBERS"],
    ["readers.files.formats:MAX_DOCUMENT_BYTES"],
    ["readers.metrics.recorder:MAX_SERIES"],
    ["readers.metrics.files.records:MAX_RECORD_BYTES"],
    ["readers.metrics.files.reading:MAX_OF_ROLE"],
    ["readers.metrics.files.runs:MAX_FILES_OF_RUN"],
    ["readers.flight_recorder.files:MAX_DUMP_BYTES", "readers.flight_recorder.files:MAX_TOTAL_BYTES"],
    ["readers.flight_recorder.dump:MAX_GROUPS", "readers.flight_recorder.dump:MAX_MEMBERS"],
    ["readers.flight_recorder.dump:MAX_ENTRIES"],
    ["readers.checkpoints.contents:MAX_BYTES_BESIDE_LOG", "readers.checkpoints.contents:MAX_BYTES_AFTER_NAN"],
    [
        "readers.checkpoints.formats.inert_pickle:MAX_PICKLE_BYTES",
        "readers.checkpoints.formats.inert_pickle:MAX_OPERATIONS",
        "readers.checkpoints.formats.torch_files:MAX_DEPTH",
    ],
    ["readers.checkpoints.formats.safetensors:MAX_HEADER_BYTES"],
    ["readers.slurm.commands:TIMEOUT_SECONDS"],
    ["readers.slurm.files:MAX_SEARCHED"],
    ["firstfault.api.saved_reports:MAX_REPORT_BYTES"],
    ["firstfault_probe.channel:MAX_FILE_BYTES"],
    ["firstfault_probe.crash.recorder:MAX_REPEATS"],
    ["firstfault_probe.crash.values:MAX_SCANNED"],
    ["readers.environment.outdated:MAX_PROJECT_FILES"],
    ["analysis.training_traits:MAX_FILES"],
    ["analysis.origin.core.machine:MAX_WORK"],
    ["analysis.origin.library.settings_files:MAX_CHARACTERS"],
    ["analysis.workspace:MAX_SOURCE_CHARACTERS", "analysis.workspace:MAX_NOTEBOOK_BYTES"],
    [],
    ["analysis.configuration:MAX_CONFIGURATION_BYTES"],
    ["analysis.flow.index:MAX_FILES"],
    ["analysis.flow.core.state:MAX_STEPS", "analysis.flow.core.state:MAX_SECONDS"],
    ["analysis.flow.index:MAX_STEPS_OF_A_TEST_FILE"],
    ["analysis.linter:MAX_FILES_TO_COUNT_HINTS"],
    ["analysis.flow.budget:MAX_CALL_DEPTH"],
    ["analysis.flow.candidates:MAX_MODEL_FILES"],
    ["analysis.flow.stubs.reflection:MAX_TARGETS"],
    ["fixes.fixing:MAX_ROUNDS"],
]


def test_the_stated_limits_are_those_of_the_code():
    section = PAGE.read_text(encoding="utf-8").partition("## Sizes")[2].partition("\n## ")[0]
    rows = re.findall(r"(?m)^\| (.*?) \| (.*?) \|", section)[1:]
    for (what, stated), constants in zip(rows, ROWS, strict=True):
        for (digits, unit), constant in zip(re.findall(r"(\d[\d,]*) ?(\w*)", stated), constants, strict=True):
            meanings = {int(digits.replace(",", "")) * base ** PREFIXES.get(unit, 0) for base in (1000, 1024)}
            name = constant if constant.startswith("firstfault") else f"firstfault_engine.{constant}"
            assert resolve_name(name) in meanings, what
