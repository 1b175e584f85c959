"""Reads whose code a frame is: the user's, an installed package's, or that of an application that was checked out."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.model.framework import Frameworks
from firstfault_engine.model.run import Run
from firstfault_engine.model.traceback import Frame

MAX_FRAMES = 400  # different paths that are weighed: a recursion or a thousand ranks repeat them
MAX_PATH = 400

_CONSOLE_SCRIPT = lazy_pattern(r"/bin/[\w-]+$|(?i:\.exe)[/_]")
_RUN_AS_MODULE = ("_run_module_as_main", "_run_code")
# What the user's own line does to a library's object: `row["label"]`, `config.size`, `a + b`.
_OPERATOR = lazy_pattern(r"(?!__(?:call|init|new|post_init|iter|next|enter|exit)__)__\w+__")
_DECORATOR = lazy_pattern(r"(?<![\w.])(?:\w+|[\w.]+\._(?:old|orig)\w*)\((?:self, )?\*args, \*\*kw")
_FOLDER = lazy_pattern(r"(?![/\\]{2})[\w./\\:+@() ~-]{2,160}")


class Owner(NamedTuple):
    name: str
    kind: str = "package"  # or a checkout's: application, plugin or model
    folder: str | None = None  # of a checkout, as the log writes it


def read_application(run: Run) -> None:
    """Adds `wrote_code`; and `application`, with its folder, for a job that runs another's program."""
    facts, frameworks = run.profile.facts, run.frameworks
    frames = list({frame.path: frame for each in run.tracebacks for frame in each.frames}.values())[:MAX_FRAMES]
    checkouts = (_checkout(frame, facts, frameworks) for frame in frames)
    if checkout := next((each for each in checkouts if each and each.kind == "application" and each.folder), None):
        facts |= {"application": checkout.name, "application.folder": checkout.folder or ""}
    wrote_code = any(_is_own(frame, facts, frameworks) for frame in frames)
    server = facts["stack"] if "serves" in facts and "is_called" not in facts else None
    if not wrote_code and (name := server or _started_package(run)):
        facts.setdefault("application", name)
    if wrote_code or "application" in facts:
        facts["wrote_code"] = "true" if wrote_code else "false"


def owner_facts(frames: Sequence[Frame], facts: Mapping[str, str], frameworks: Frameworks) -> dict[str, str]:
    """Who raised an exception and who called them, from the frames below the user's last."""
    below: list[Frame] = []
    for frame in reversed(frames[-MAX_FRAMES:]):
        if _is_own(frame, facts, frameworks):
            break
        below.append(frame)
    if not below:
        return {"raised_in": "user"} if frames else {}
    owners = [_owner(frame, facts, frameworks) for frame in below]
    # A package whose decorator only hands the call on is not the caller.
    owners[1:] = [
        None if each and each.kind == "package" and _DECORATOR.search(frame.code or "") else each
        for frame, each in zip(below[1:], owners[1:], strict=True)
    ]
    chain = [each for each in dict.fromkeys(owners) if each and each.name not in frameworks.plumbing]
    callers = [each for each in chain if each != owners[0]]
    roles = {"package": [each for each in owners[:1] if each], "caller": callers[:1]}
    roles |= {"library": chain[:1], "library_caller": chain[1:2]}
    roles["callee"] = [each for each in owners if each][-1:]
    roles["plugin"] = [each for each in chain if each.kind == "plugin"][:1]
    roles["remote_model"] = [each for each in chain if each.kind == "model"][:1]
    found = {"raised_in": "library"}
    if len(below) == len(frames) or not _OPERATOR.fullmatch(below[-1].function or ""):
        found["inside_library"] = "true"
    if len(below) < min(len(frames), MAX_FRAMES):
        found["called_at"] = f"{frames[-len(below) - 1].path}:{frames[-len(below) - 1].line}"
    for role, owner in ((role, owner) for role, some in roles.items() for owner in some):
        found |= {role: owner.name, f"{role}.kind": owner.kind}
        if owner.folder:
            found[f"{role}.folder"] = owner.folder
        if owner.kind == "package":
            found[f"{role}.distribution"] = frameworks.distributions.get(owner.name, owner.name)
    if last := next((frame for frame, owner in zip(below, owners, strict=True) if owner in chain[:1]), None):
        found["library.code"] = last.code or ""
    return found


def named_owner_facts(exception_type: str, frameworks: Frameworks) -> dict[str, str]:
    """Who raised an exception that was pasted with no frames, where its type is that of a known package."""
    package, dot, _ = exception_type.partition(".")
    if not dot or package not in frameworks.distributions or package in frameworks.plumbing:
        return {}
    return owner_facts([Frame(f"site-packages/{package}/", 0)], {}, frameworks)


def _is_own(frame: Frame, facts: Mapping[str, str], frameworks: Frameworks) -> bool:
    is_named = bool(frame.path) and not _CONSOLE_SCRIPT.search(frame.path)  # a web page drops `<frozen runpy>`
    return frame.is_users and is_named and _owner(frame, facts, frameworks) is None


def _owner(frame: Frame, facts: Mapping[str, str], frameworks: Frameworks) -> Owner | None:
    if checkout := _checkout(frame, facts, frameworks):
        return checkout
    if frame.package:
        return Owner(frame.package)
    folder = facts.get("application.folder")
    if folder and frame.is_users and frame.path.startswith((f"{folder}/", f"{folder}\\")):
        return Owner(facts["application"], "application", folder)
    return None


def _checkout(frame: Frame, facts: Mapping[str, str], frameworks: Frameworks) -> Owner | None:
    if "-packages" in frame.path or len(frame.path) > MAX_PATH:
        return None
    path = frame.path.replace("\\", "/")
    for framework, checkout in frameworks.checkouts:
        if f"uses.{framework}" in facts and (found := re.search(checkout.pattern, path)):
            folder = frame.path[: found.end("folder")] if found.groupdict().get("folder") else ""
            name = found.groupdict().get("name") or framework
            return Owner(name, checkout.kind, folder if _FOLDER.fullmatch(folder) else None)
    return None


def _started_package(run: Run) -> str | None:
    """The package whose own command was run, as in `lm_eval …` or `python -m lm_eval`, unless it is a launcher."""
    launchers = run.frameworks.frames("launcher")
    for frames in (each.frames for each in run.tracebacks if each.frames):
        is_started = _CONSOLE_SCRIPT.search(frames[0].path.replace("\\", "/")) or frames[0].function in _RUN_AS_MODULE
        first = next((frame for frame in frames if frame.package), None)
        if is_started and first and first.package not in run.frameworks.plumbing:
            path = first.path.replace("\\", "/")
            if not any(part.partition(":")[0] in path for part in launchers):
                return first.package
    return None
