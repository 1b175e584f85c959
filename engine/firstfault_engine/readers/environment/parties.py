"""Reads from the log alone which two sides do not fit: the `consumer` that asks for a name, and its `provider`."""

import re
import sys
from collections.abc import Iterator, Mapping
from itertools import dropwhile, takewhile

from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.model.framework import Frameworks
from firstfault_engine.model.run import Run
from firstfault_engine.model.traceback import CHAIN_ENDS, Frame, Raised, Traceback
from firstfault_engine.readers.environment.misfits import Misfit, makes_demands, misfit_of, stated_files
from firstfault_engine.readers.environment.packages import canonical
from firstfault_engine.readers.profile.owners import owner_facts

_READS_SAVED = lazy_pattern(r"from_(?:pretrained|dict|json|config|peft)")


def read_parties(run: Run) -> None:
    for traceback in run.tracebacks:
        first: dict[tuple[str, str], dict[str, str]] = {}
        for raised in errors_of(traceback):
            if misfit := misfit_of(raised):
                facts = party_facts(raised, misfit, run.profile.facts, run.frameworks) | raised.facts
                # An error that only repeats an earlier one of its chain is about that one's parties.
                raised.facts = first.setdefault((misfit.owner, misfit.name), facts) | raised.facts


def errors_of(traceback: Traceback) -> Iterator[Raised]:
    chain = traceback.chain
    weighed = chain if len(chain) <= 2 * CHAIN_ENDS else chain[:CHAIN_ENDS] + chain[-CHAIN_ENDS:]
    return (raised for raised in weighed if raised.type)


def party_facts(raised: Raised, misfit: Misfit, job: Mapping[str, str], frameworks: Frameworks) -> dict[str, str]:
    facts = {"misfit.kind": misfit.kind, "misfit.name": misfit.name, "misfit.owner": misfit.subject}
    if misfit.kind == "symbol":
        package = Frame(misfit.owner, 0).package
        return facts | (_role("consumer", package, frameworks) | {"consumer.kind": "package"} if package else {})
    if misfit.module in sys.stdlib_module_names:
        facts["misfit.is_standard"] = "true"
    elif provider := _provider(raised, misfit, frameworks):
        facts |= _role("provider", provider, frameworks)
        facts["provider"] = facts["provider.distribution"]
    facts |= _inheritance(raised, misfit, frameworks) | _source_tree(raised, misfit, frameworks)
    return facts | _consumer(misfit, {**job, **facts, **raised.facts}, frameworks)


def _inheritance(raised: Raised, misfit: Misfit, frameworks: Frameworks) -> dict[str, str]:
    """Whether the user's line counted on a base class. The nearest library that ran the line may own that class."""
    if not (misfit.frames and misfit.frames[0].is_users and misfit.frames[0] is raised.frames[-1]):
        return {}
    code, member = misfit.frames[0].code or "", misfit.name
    if misfit.kind == "attribute":
        is_inherited = misfit.owner == "super" or f"self.{member}(" in code
    else:
        is_inherited = bool(re.search(rf"\bsuper\([\w, ]*\)\.{re.escape(misfit.owner.rpartition('.')[2])}\(", code))
    if not is_inherited:
        return {}
    libraries = (frame.package for frame in misfit.frames if frame.package and frame.package not in frameworks.plumbing)
    base = next(libraries, None)
    return {"misfit.is_inherited": "true"} | ({"base_library": _distribution(base, frameworks)} if base else {})


def _source_tree(raised: Raised, misfit: Misfit, frameworks: Frameworks) -> dict[str, str]:
    """The folder outside site-packages from which a known library was imported."""
    if misfit.module not in frameworks.distributions:
        return {}
    for path in (*stated_files(raised), *(frame.path for frame in raised.frames)):
        found = re.fullmatch(rf"([\w./\\:+@ ~-]{{1,160}})[/\\]{misfit.module}[/\\]__init__\.py", path)
        if found and "-packages" not in path:
            return {"source_tree": found[1]}
    return {}


def _provider(raised: Raised, misfit: Misfit, frameworks: Frameworks) -> str | None:
    if known := raised.facts.get("provider") or raised.facts.get("api.package"):
        return known
    if module := misfit.module:
        is_seen = any(frame.package == module for frame in raised.frames)
        # A module that an installed package's own line names is installed too.
        asking = (frame.code or "" for frame in misfit.frames[:1] if frame.package and misfit.kind == "name")
        is_seen |= any(re.search(rf"(?<![\w.]){module}(?:\.\w| import )", code) for code in asking)
        is_installed = is_seen or re.search(rf"-packages[/\\]{module}\b", raised.message[:2000])
        return module if is_installed or module in frameworks.distributions else None
    # A hook or a wrapper below the line that asked is the provider's own, unless everything inherits it.
    below = raised.frames[-1] if raised.frames and not makes_demands(raised.frames[-1]) else None
    return below.package if below and below.package not in frameworks.plumbing else None


def _consumer(misfit: Misfit, known: Mapping[str, str], frameworks: Frameworks) -> dict[str, str]:
    provider = known.get("provider")

    def is_providers(frame: Frame) -> bool:
        return bool(frame.package and provider) and _is_same(_distribution(frame.package or "", frameworks), provider)

    frames = misfit.frames
    if not misfit.module:
        frames = list(dropwhile(lambda frame: frame.package in frameworks.plumbing, frames))
    # A package that refuses its own keyword was handed that by its caller, unless it read it from a saved file.
    is_saved = any(_READS_SAVED.search(frame.function or "") for frame in takewhile(is_providers, frames))
    if misfit.kind == "keyword" and (not is_saved or known.get("api.is_passed_on")):
        frames = list(dropwhile(is_providers, frames))
    owners = owner_facts(frames[:1], known, frameworks)
    facts = {name.replace("package", "consumer"): value for name, value in owners.items() if name.startswith("package")}
    if owners.get("raised_in") == "user":
        facts["consumer.kind"] = "user"
    if frames and is_providers(frames[0]):
        facts["misfit.is_internal"] = "true"
    if (
        frames
        and misfit.name
        and (holder := re.search(rf"(?<!\w)(?!self\.{misfit.name}\b)(\w+)\.{misfit.name}\b", frames[0].code or ""))
    ):
        facts["misfit.holder"] = holder[1]
    return facts


def _is_same(one: str, other: str | None) -> bool:
    return canonical(one) == canonical(other or "")


def _role(role: str, package: str, frameworks: Frameworks) -> dict[str, str]:
    return {role: package, f"{role}.distribution": _distribution(package, frameworks)}


def _distribution(package: str, frameworks: Frameworks) -> str:
    return frameworks.distributions.get(package, package)
