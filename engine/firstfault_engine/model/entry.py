"""One failure of the catalogue, as its TOML file states it."""

from typing import Literal

from pydantic import Field

from firstfault_engine.model.base import Model
from firstfault_engine.model.origin import Origin
from firstfault_engine.model.patch import Patch
from firstfault_engine.model.report import Category, Confidence, Hypothesis

Role = Literal[
    "cause",  # can start a failure
    "victim",  # what a rank says when another has failed: a timeout, a closed connection
    "wrapper",  # a launcher's or library's summary of some other error
    "noise",  # looks alarming and is not
]
SourceSign = Literal["unguarded-operation"]  # what the job's source may show, which puts some advice first


class Match(Model):
    """One way that the failure shows. Every field that is set must hold."""

    text: str | None = None  # literal, case-sensitive part of one line; of `Type: message` for an exception
    signal: str | None = None  # instead of text: something that the engine worked out, such as "loss-not-finite"
    pattern: str | None = None  # regular expression, tried only where `text` is found; named groups become facts
    unless: list[str] = []  # literals that rule the match out
    frame: str | None = None  # literal in the path, function or code of one of the traceback's frames
    on: Literal["exception", "line", "any"] = "any"
    when: list[str] = []  # conditions on the facts: "name", "!name", "name=a|b", "name!=a|b", "name>=2.6"
    confidence: Confidence | None = None  # where it differs from the entry's


class Advice(Model):
    """One fix. `{{fact}}` and `{{fact|fallback}}` are filled in; with neither at hand the fix is left out."""

    text: str
    when: list[str] = []
    snippets: dict[str, str] = {}  # by stack, or "default"
    edits_code: bool | None = None  # where its words do not show it
    first_if: SourceSign | None = None


class Detail(Model):
    """A sentence that is added to the mechanism where this log has the facts for it."""

    text: str
    when: list[str] = []


class ConditionalHypothesis(Hypothesis):
    when: list[str] = []
    first_if: SourceSign | None = None


class Entry(Model):
    id: str = Field(pattern=r"^[a-z0-9]+(-[a-z0-9]+)*$")
    category: Category
    title: str
    role: Role = "cause"
    confidence: Confidence = "confirmed"
    priority: int = 0  # of the entries that match one event the highest wins, then the most specific match
    consequence_of: list[str] = []  # ids or categories that explain this failure when they are present too
    catch_all: bool = False  # it knows little but the exception's type, so the frameworks' general fixes come first
    any_code: bool = False  # any code can fail so, for any reason, as with every catch-all
    several_causes: bool = False  # in another's code the message leaves the cause open, so it is at most likely there
    mechanism: str
    symptoms: list[str] = []
    keywords: list[str] = []  # what people call it, for `explain`
    confirm: str = ""
    verify: str | None = None
    verify_note: str | None = None
    lint_rules: list[str] = []
    related: list[str] = []
    references: list[str] = []
    sample: str  # a short log that gives this entry; empty where only a checkpoint shows it
    near_misses: list[str] = []  # short logs that must not
    match: list[Match] = Field(min_length=1)
    detail: list[Detail] = []
    hypotheses: list[ConditionalHypothesis] = []
    fix: list[Advice] = []
    origin: list[Origin] = []
    patch: list[Patch] = []  # the first that fits is offered
