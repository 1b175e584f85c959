"""Finds the release that explains a refused keyword, a missing argument, or one too many."""

import re
from collections.abc import Iterator
from dataclasses import replace
from difflib import get_close_matches

from firstfault_engine.catalogue.api_history.format import POSITIONS, REQUIRED
from firstfault_engine.catalogue.api_history.history import History
from firstfault_engine.catalogue.api_history.table import Table
from firstfault_engine.readers.releases.search import Found, Search, is_distinctive, likely_bases, words

# For an error with no frames: the functions that pass the keywords they do not know to a callee of such a name.
_PASSED_ON_BY = (
    (r"Unpickler", "torch", "load:torch.serialization"),
    (r"\w+(?:Model|For[A-Z]\w+)\.__init__", "transformers", "PreTrainedModel.from_pretrained"),
)
# So many classes have these, each with its own parameters, that one tells nothing of another.
_UNRELATED = ("__init__", "__call__", "forward")


def find_parameter(search: Search) -> Found | None:
    message, name = search.raised.texts[0], search.misfit.name
    if missing := re.search(r"missing \d+ required [\w-]+ arguments?: '(\w+)'", message):
        return _required(search, missing[1])
    if given := re.search(r"takes [\w ]{1,20} positional arguments? but (\d{1,3}) (?:were|was) given", message):
        name = POSITIONS + given[1]
    if not name:
        return None
    histories = [_named(table, title, name) for table, title in _callees(search, name)]
    found = search.found("parameter", filter(None, histories))
    # One argument too many is more often a slip than a release's doing, unless a library made the call.
    if found and given and search.caller and search.caller.is_users:
        return None
    if found and found.change.kind == "removed":
        return replace(found, new_call=_settings_call(search, found.history))
    return found or _expected(search, name) or (None if given else _passed_on(search, name))


def nearest_parameter(search: Search) -> str | None:
    """The parameter of a library's function that a keyword unknown to every release may be a misspelling of."""
    name, (cls, _, method) = search.misfit.name, search.misfit.owner.rpartition(".")
    for table in search.tables_with(cls) if cls and search.misfit.kind == "keyword" else ():
        if table.mentions(name) or not search.may_own(table.package, cls, False):
            continue
        owners = table.own_ancestors(cls) if method == "__init__" else [cls]
        names = [each for owner in owners for each in table.block("def", f"{owner}.{method}").names]
        for close in get_close_matches(name, list(filter(str.isidentifier, names)), cutoff=0.8):
            if table.parameter(search.misfit.owner, close).has(search.job.get(f"version.{table.package}")):
                return close
    return None


def _callees(search: Search, name: str) -> Iterator[tuple[Table, str]]:
    """Yield the functions that the error may name. Before Python 3.10 it gives a method without its class."""
    callee = search.misfit.owner
    cls, _, method = callee.rpartition(".")
    for table in search.tables_with(cls or method):
        titles = [callee] if cls else table.functions.get(method, [])
        if not cls and method in _UNRELATED:
            called = set(re.findall(r"(\w+)\(", search.code)) - {"super", method}
            if not called and method == "__init__" and is_distinctive(name):
                titles = [title for title in table.functions_with(name) if title.endswith(".__init__")]
            else:
                titles = [title for title in titles if title.partition(".")[0] in called]
        for title in titles:
            owner = title.partition(":")[0].partition(".")[0]
            history = table.parameter(title, name)
            is_telling = bool(history.replacements) or is_distinctive(name)
            # A method's bare name does not say whose it is.
            is_named = cls or "." not in title.partition(":")[0] or method in _UNRELATED or is_distinctive(method)
            if history.present and (is_named or is_telling) and search.may_own(table.package, owner, is_telling):
                yield table, title


def _named(table: Table, title: str, name: str) -> History | None:
    """The history of a parameter. That of a position is given under the one name that came or went with it."""
    history = table.parameter(title, name)
    if not name.startswith(POSITIONS):
        return history
    names = table.block("def", title).names
    alike = [each for each, bits in names.items() if bits == history.present and each.isidentifier()]
    return table.parameter(title, alike[0]) if len(alike) == 1 else None


def _settings_call(search: Search, history: History) -> str | None:
    """The class of settings with the parameter in it, as `SFTConfig` has those that `SFTTrainer` lost."""
    table, stem = search.tables[history.package], "".join(words(history.owner)[:-1])
    if not (stem and table.exports(cls := f"{stem}Config")) or cls == history.owner or "." in history.owner:
        return None
    own = table.parameter(f"{cls}.__init__", history.name)
    installed = search.job.get(f"version.{own.package}")
    name = own.name if own.has(installed) else own.successor(installed)[0]
    return f"{cls}({name}=...)" if name and own.package == history.package else None


def _required(search: Search, name: str) -> Found | None:
    """A parameter that has had no default since some release."""
    for table, title in _callees(search, REQUIRED + name):
        history = table.parameter(title, REQUIRED + name)
        change = history.arrival(search.job.get(f"version.{history.package}"))
        if change and not (search.caller and search.caller.package == history.package):
            assumed = not search.is_shown(history.package)
            return Found("parameter", replace(history, name=name), change, "required", assumed)
    return None


def _expected(search: Search, name: str) -> Found | None:
    """A parameter that a newer library passes to a method, and that an override or a patch of it lacks."""
    cls, _, function = search.misfit.owner.rpartition(".")
    for table in search.tables_with(name):
        if not (search.is_running(table.package) or (not search.raised.frames and is_distinctive(name))):
            continue
        is_caller = search.caller is not None and search.caller.package == table.package
        if search.caller and search.caller.package and not is_caller:
            continue
        methods = [
            method
            for method in table.functions
            if method == function
            or (is_distinctive(method) and function.endswith(f"_{method}"))
            or (is_caller and f"self.{method}(" in search.code)
        ]
        bases = likely_bases(table, cls) if cls and methods else []
        for title in (title for method in methods if method not in _UNRELATED for title in table.functions[method]):
            owner, _, method = title.partition(".")
            is_related = owner in bases if cls else is_distinctive(method)
            history = _named(table, title, name) if is_related and ":" not in title and owner != cls else None
            if history and (change := history.arrival(search.job.get(f"version.{table.package}"))):
                assumed = not search.is_running(table.package)
                return Found("parameter", history, change, "expected", assumed, _overrider(search, cls, function))
    return None


def _overrider(search: Search, cls: str, function: str) -> str | None:
    """The library that has the class, or whose name the patch bears."""
    named = [table.package for table in search.tables.values() if cls and table.exports(cls)]
    named += [word for word in map(str.lower, words(cls or function)[:1]) if word in search.known_packages]
    return next(iter(named), None)


def _passed_on(search: Search, name: str) -> Found | None:
    """A keyword that a library's function did not know, and so handed to one that refused it."""
    for frame in reversed(search.raised.frames[-20:]):
        if (table := search.tables.get(frame.package or "")) is None or not table.mentions(name):
            continue
        module = frame.path.replace("\\", "/").rpartition(f"/{table.package}/")[2].removesuffix(".py").replace("/", ".")
        titles = table.functions.get((frame.function or "").rpartition(".")[2], [])
        here = [title for title in titles if table.may_be_in(title, f"{table.package}.{module}")]
        if found := search.found("parameter", (table.parameter(title, name, True) for title in here)):
            return replace(found, is_passed_on=True)
    for callee, package, title in _PASSED_ON_BY if not search.raised.frames else ():
        if package in search.tables and re.fullmatch(callee, search.misfit.owner):
            found = search.found("parameter", [search.tables[package].parameter(title, name, True)])
            return found and replace(found, is_assumed=False, is_passed_on=True)
    return None
