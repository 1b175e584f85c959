"""Reads one metric file, of any format, into series."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import BinaryIO, NamedTuple

from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.model.lines import Line
from firstfault_engine.model.series import MetricSeries, Role
from firstfault_engine.readers.metrics.files import csv_rows, json_lines, tensorboard, wandb
from firstfault_engine.readers.metrics.files.records import DamagedError, Format, Record
from firstfault_engine.readers.metrics.names import LOSSES, epoch_column, is_evaluation, role_of, step_column
from firstfault_engine.readers.metrics.recorder import Recorder
from firstfault_engine.readers.metrics.tables import without_placeholders

FORMATS = (tensorboard.FORMAT, wandb.FORMAT, csv_rows.FORMAT, json_lines.FORMAT)
MAX_NAME_CHARS = 80
MAX_OF_ROLE = 8  # metrics that are followed of one record

_ORDER: tuple[Role, ...] = ("loss", "grad_norm", "loss_scale", "lr", "eval", "part", "reward", "memory")
# The folder or file of one phase of a run: `validation/`, `Loss_train/` of `add_scalars`, `val_log.csv`.
PHASE = lazy_pattern(
    r"(?i)(?<=/)(?:[^/]{0,60}loss[^/]{0,20}[_/])?(?:train(?:ing)?|val(?:id(?:ation)?)?|eval|test)(?:_?loss)?(?=/[^/]*$)"
    r"|(?<![a-z])(?:train(?:ing)?|val(?:id(?:ation)?)?|eval|test)(?![a-z])(?=[^/]*\.(?:[ct]sv|jsonl?)$)"
)


@dataclass(frozen=True, slots=True)
class MetricFile:
    name: str
    format: Format
    modified: float | None
    is_named: bool  # by the user
    series: list[MetricSeries]
    exit: Line | None = None  # states an exit code other than 0
    damage: str | None = None  # why it could not be read to its end

    @property
    def losses(self) -> list[MetricSeries]:
        return [series for series in self.series if series.role in LOSSES]


class _Columns(NamedTuple):
    step: str | None
    epoch: str | None
    metrics: list[tuple[str, str, Role]]  # the field, the name to show, the role


def format_of(name: str, head: bytes) -> Format | None:
    path = name.lower().replace("\\", "/")
    return next((each for each in FORMATS if each.matches(path, head)), None)


def read_metric_file(name: str, file: BinaryIO, kind: Format, modified: float | None, is_named: bool) -> MetricFile:
    """Returns what the file holds, up to any damage. Each point's line is made up from its record."""
    reader = _RecordReader(name, kind)
    damage = None
    try:
        reader.read(kind.records(file))
    except DamagedError as error:
        damage = str(error)
    except (OSError, EOFError) as error:
        damage = f"could not be read to its end ({error})"
    return MetricFile(name, kind, modified, is_named, list(reader.recorder.series.values()), reader.exit, damage)


class _RecordReader:
    def __init__(self, name: str, kind: Format) -> None:
        self.recorder = Recorder(detailed=True)
        self.exit: Line | None = None
        self._name, self._kind = name, kind
        phase = PHASE.search("/" + name.replace("\\", "/"))
        self._is_evaluation = bool(phase and is_evaluation(phase[0].lower().rpartition("loss_")[2]))

    def read(self, records: Iterable[Record]) -> None:
        filled: set[str] = set()  # the fields of the last record with a training loss
        for number, fields in records:
            if code := fields.get("_exit_code"):
                self.exit = self._line(number, f"Process finished with exit code {code}")
            columns = _columns(tuple(fields), self._is_evaluation)
            if not columns.metrics:
                continue
            values = [(name, role, fields[field]) for field, name, role in columns.metrics]
            present = [(name, role, value) for name, role, value in values if value is not None]
            left_out = []
            if len(present) < len(values):
                # A row that fills other columns is of another kind, and its loss is not missing.
                own = {field for field, value in fields.items() if value is not None}
                filled = own if any(role in ("loss", "part") for _, role, _ in present) else filled
                left_out = [each for each in values if each[2] is None and each[1] == "loss" and own <= filled]
            elif self._kind is not tensorboard.FORMAT:
                filled = set(fields)
            if present or left_out:
                kept = without_placeholders(present) if self._kind.is_table else present
                self.recorder.add(self._progress(number, fields, columns, [*present, *left_out]), [*kept, *left_out])

    def _progress(
        self,
        number: int,
        fields: dict[str, float | None],
        columns: _Columns,
        values: list[tuple[str, Role, float | None]],
    ) -> Line:
        epoch, step = (_count(fields[name]) if name else None for name in (columns.epoch, columns.step))
        words = [f"{name}={count}" for name, count in (("epoch", epoch), ("step", step)) if count is not None]
        words += [f"{name}=null" if value is None else f"{name}={value:.6g}" for name, _, value in values]
        line = self._line(number, " ".join(words))
        line.progress, line.epoch, line.step, line.rank = True, epoch, step, _count(fields.get("rank"))
        return line

    def _line(self, number: int, text: str) -> Line:
        return Line(self._name, number, text, text, position=number)


@lru_cache(maxsize=256)
def _columns(fields: tuple[str, ...], of_evaluation: bool) -> _Columns:
    metrics = []
    for field in fields:
        name = "".join(filter(str.isprintable, field[:MAX_NAME_CHARS]))
        name = f"val/{name}" if of_evaluation and not is_evaluation(name) else name
        if role := role_of(name):
            metrics.append((field, name, role))
    metrics.sort(key=lambda metric: (_ORDER.index(metric[2]), len(metric[1])))
    # Of a role that has many, such as each layer's gradient norm, the plainest names are enough.
    few = [
        each for index, each in enumerate(metrics) if index < MAX_OF_ROLE or metrics[index - MAX_OF_ROLE][2] != each[2]
    ]
    return _Columns(step_column(list(fields)), epoch_column(list(fields)), few)


def _count(value: float | None) -> int | None:
    return int(value) if value is not None and 0 <= value < 1e15 else None
