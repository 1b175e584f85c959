"""What the extension and the server say to each other beyond LSP. The other side is extension/src/protocol.ts."""

import json
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import ConfigDict, Field, Json, ValidationError
from pydantic.alias_generators import to_camel

from firstfault.lsp.checked_edits import DocumentEdit
from firstfault_engine.errors import InputError
from firstfault_engine.model.base import Model, first_problem
from firstfault_engine.model.report import Report

Tone = Literal["failure", "inconclusive", "no-failure", "warning", "fixed", "superseded"]

_Self = TypeVar("_Self", bound="Message")


class Message(Model):
    model_config = ConfigDict(alias_generator=to_camel, extra="ignore")

    @classmethod
    def parse(cls: type[_Self], params: object) -> _Self:
        # A selection or a terminal's chunk may end in half a surrogate pair, which pydantic refuses.
        data = json.dumps(_plain(params or {}), ensure_ascii=False).encode(errors="replace")
        try:
            return cls.model_validate_json(data)
        except ValidationError as error:
            raise InputError(f"Invalid request: {first_problem(error)}") from error


def _plain(value: object) -> object:
    """Returns it as dicts. pygls hands over the objects of methods that it does not know as named tuples."""
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return {name: _plain(item) for name, item in value._asdict().items()}
    return value


def to_json(result: object) -> object:
    if isinstance(result, list):
        return [to_json(item) for item in result]
    if not isinstance(result, Message):
        return result
    # Unset fields are left out at the top only: a report keeps the nulls of its contract.
    return {name: value for name, value in result.model_dump(mode="json", by_alias=True).items() if value is not None}


class Place(Message):
    path: Path
    line: int = Field(ge=1)
    cell: int | None = None


class Storage(Message):
    path: Path


class Input(Message):
    """One of `text`, `paths` and `job`."""

    text: str | None = None
    name: str = "text"  # what evidence calls it; as with a file, its suffix may say how to read it
    subject: str | None = None  # what the history calls it
    origin: Place | None = None  # where in a saved file `text` starts
    paths: list[str] = Field(default=[])  # or file URIs
    job: str | None = None
    source: Path | None = None  # the job's code, in place of the workspace
    notebook: Path | None = None  # whose cell printed `text`
    execution_counts: list[int | None] = Field(default=[])  # of that notebook's cells, in their order
    at_once: bool = False  # answer before the workspace has been searched for suspects


class Diagnosis(Message):
    id: str
    report: Report
    markdown: str


class Sample(Message):
    log: Path
    model: Path
    folder: Path


class Forget(Message):
    id: str | None = None  # None: all


class CommandOutput(Message):
    """A batch of a command's output. Each describes its command, so that a restarted server picks up a running one."""

    id: int
    terminal: int
    command_line: str
    shell_pid: int | None = None
    cwd: Path | None = None
    text: str = ""
    dropped: int = 0  # characters lost before `text`
    ended: bool = False
    exit_code: int | None = None


class InTerminal(Message):
    terminal: int | None = None
    line: str | None = None


class Span(Message):
    """A part of a line, in UTF-16 units."""

    start: int
    length: int


class Query(Message):
    query: str = ""


class Item(Message):
    id: str
    label: str
    description: str = ""
    detail: str = ""
    group: str = ""


class Run(Item):
    """A row of the history. Its `group` is a tone, and rows with the same `job` and `folder` belong together."""

    job: str
    folder: str
    can_rerun: bool


class PageAddress(Message):
    kind: Literal["report", "entry", "rule"]
    id: str
    nonce: str = Field(pattern=r"^[A-Za-z0-9]+$")


class Mark(Place):
    message: str
    tone: Tone


class Page(Message):
    title: str
    html: str
    marks: list[Mark] = Field(default=[])
    place: Place | None = None  # the first line of code that it names


class Shell(Message):
    shell: str = "sh"
    python: str | None = None  # the interpreter that trains, where the editor knows it


class InFile(Shell):
    path: Path
    line: int = 1


class Click(Message):
    action: Literal["open", "evidence", "apply", "save", "verify", "rerun", "copy", "ask"]
    path: str | None = None
    source: str | None = None
    line: int | None = None
    cell: int | None = None
    rule: str | None = None
    fix: str | None = None
    number: int | None = Field(default=None, ge=0)  # among the cause and the warnings, for one's repair


class Act(Shell):
    id: str
    click: Click


class Typed(Message):
    text: str
    cwd: Path | None = None


class Effect(Message):
    """What the editor is to do after a click."""

    edit: list[DocumentEdit] | None = None
    save: list[Path] | None = None
    open: Place | None = None
    type: Typed | None = None
    clipboard: str | None = None
    chat: str | None = None  # for the chat's box, unsent
    message: str | None = None


class ToolCall(Message):
    name: str
    input: Json[dict[str, Any]]  # as text, since pygls would rename the keys of an object


class ToolAnswer(Message):
    text: str  # the result, as JSON
