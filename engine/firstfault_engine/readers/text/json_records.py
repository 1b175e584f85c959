"""Reads a structured log record, such as a line of JSON or a row of a table: its message, its time and its writer.

Loggers and log services differ in what they call these fields and in how deeply they nest them, and in little else.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

Role = Literal["message", "text", "traceback", "time", "host", "stream", "rank", "local_rank", "level"]

# In lower case and without punctuation, the preferred ones first.
_FIELD_NAMES: dict[Role, str] = {
    "message": "pycallstack message msg log textpayload logmessage logentry logline raw",
    # As common in data sets: these count only at the top of a record.
    "text": "event text line content body data resultdescription",
    "traceback": "excinfo exception traceback stacktrace stackinfo exctext stack error",
    "time": "tsns time timestamp asctime ts timegenerated realtimetimestamp timeunixnano datetime date eventtime",
    "host": "pod podname host hostname node nodename computer instanceid instance",
    "stream": "logstreamname logstream taskname containername container containerid stream streamname service",
    "rank": "globalrank rank",
    "local_rank": "localrank",
    "level": "level levelname severity",
}
_ROLES = {name: (role, rank) for role, names in _FIELD_NAMES.items() for rank, name in enumerate(names.split())}
_METRIC_WORDS = ("loss", "step", "iter", "grad", "epoch")
_MAX_DEPTH = 4


@dataclass(slots=True)
class Record:
    """One record of a structured log: its text, and what its fields say of the writer."""

    text: str
    rank: int | None = None
    local_rank: int | None = None
    host: str | None = None
    time: str | None = None
    stream: str | None = None  # the container, task or log stream that it came from
    message: str | None = None  # as it stands in its field, if it has one
    number: int = 0  # of its line in the file, where that is known


def read_record(line: str) -> Record | None:
    """The record on a line of JSON. One without a message, such as a row of metrics, has the line as its text."""
    fields = _fields_on(line)
    if fields is None:
        return None
    record = record_of(fields)
    record.text = line if record.message is None else record.text
    record.host = record.host or record.stream
    return record


def record_of(fields: Mapping[str, Any]) -> Record:
    """The record that these fields make. Its text is its message, its metrics and its traceback."""
    values, beside = _by_role(fields)
    message = values.get("message")
    if message is None and (
        values.keys() & {"time", "stream"} or not {"data", "line", "content", "body"} & fields.keys()
    ):
        message = values.get("text")
    traceback, stream = values.get("traceback"), values.get("stream")
    record = Record(
        "",
        _rank(values.get("rank")),
        _rank(values.get("local_rank")),
        values.get("host"),
        values.get("time"),
        None if stream in ("stdout", "stderr") else stream,
        traceback if message is None else message,
    )
    if message and message.startswith('{"') and (inner := read_record(message)):  # a logger's, inside a service's
        message = inner.text
        record.rank = record.rank if inner.rank is None else inner.rank
        record.local_rank = record.local_rank if inner.local_rank is None else inner.local_rank
    metrics = "".join(f" {key}={value}" for key, value in _metrics(beside))
    record.text = (message or "").rstrip("\r\n") + metrics + (f"\n{traceback}" if traceback else "")
    return record


def is_log_record(line: str) -> bool:
    """Whether a line is one of a JSON-lines log, and not of a data set."""
    fields = _fields_on(line) if line.startswith('{"') else None
    if fields is None:  # it may have been cut
        return line.startswith('{"') and bool(re.search(r'"(?:message|log|textPayload)": ?"', line[:500]))
    roles = _by_role(fields)[0].keys()
    has_message = "message" in roles or "event" in fields
    return (has_message and bool(roles & {"time", "level", "rank"})) or 'loss":' in line or "record" in fields


@lru_cache(maxsize=4096)
def role_of(name: str) -> tuple[Role, int] | None:
    """What a field or column of this name holds, and its place among the names for that."""
    bare = re.sub(r"[\[(].*|_s$|\.keyword$", "", name.strip().lower())
    *_, parent, last = (re.sub(r"[^a-z]", "", part) for part in ["", *bare.split(".")])
    return _ROLES.get(parent if last == "name" else last)


def _fields_on(line: str) -> dict[str, Any] | None:
    try:
        fields = json.loads(line.strip(" [],"))
    except (ValueError, RecursionError):
        return None
    return fields if isinstance(fields, dict) else None


def _by_role(fields: Mapping[str, Any]) -> tuple[dict[Role, str], Mapping[str, Any]]:
    """The best value for each role, and the fields that stand beside the message, or else beside a loss."""
    best: dict[Role, tuple[tuple[bool, int, int], str]] = {}
    beside = fields
    pending = [("", fields, 0)]
    for parent, holder, depth in pending:
        for key, value in holder.items():
            if isinstance(value, list) and len(value) == 1 and not isinstance(value[0], dict):
                value = value[0]  # Elasticsearch's fields
            if isinstance(value, dict):
                if len(value) == 1 and "stringValue" in value:  # OpenTelemetry's
                    value = value["stringValue"]
                elif depth < _MAX_DEPTH:
                    pending.append((key, value, depth + 1))
            found = role_of(f"{parent}.name" if key == "name" else key)
            if found is None:
                beside = holder if "loss" in key and not best.keys() & {"message", "text"} else beside
                continue
            role, place = found
            is_number = type(value) in (int, float) and role in ("time", "rank", "local_rank")
            if not (is_number or isinstance(value, str)) or (role == "text" and depth):
                continue
            # torchrun's error.json has the whole traceback below its message.
            order = (value == "", 0 if key == "py_callstack" else depth, place)
            if (role not in best or order < best[role][0]) and (role != "message" or not depth or "text" not in best):
                best[role] = order, str(value)
                beside = holder if role == "message" else beside
    return {role: value for role, (_, value) in best.items() if value or role in ("message", "text")}, beside


def _metrics(fields: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
    for key, value in fields.items():
        if _is_metric(key) and isinstance(value, int | float | str | None) and value != "":
            yield key.rpartition("Payload.")[2], value


@lru_cache(maxsize=4096)
def _is_metric(key: str) -> bool:
    return any(word in key for word in _METRIC_WORDS)


def _rank(value: str | None) -> int | None:
    digits = (value or "").removesuffix(".0")  # pandas writes 3.0
    return int(digits) if digits.isascii() and digits.isdigit() and len(digits) < 8 else None
