"""Adds to each error the release that explains it, as the `api.*` facts."""

from collections.abc import Callable, Mapping

from firstfault_engine.catalogue.api_history.table import Table, load_tables
from firstfault_engine.model.run import Run
from firstfault_engine.model.traceback import Raised
from firstfault_engine.readers.environment.misfits import misfit_of
from firstfault_engine.readers.environment.reading import alike_errors
from firstfault_engine.readers.releases.attributes import find_attribute
from firstfault_engine.readers.releases.names import find_model_type, find_name
from firstfault_engine.readers.releases.parameters import find_parameter, nearest_parameter
from firstfault_engine.readers.releases.search import Found, Search, is_distinctive

_COMPILED = ("torch", "numpy")
_FINDERS: dict[str, Callable[[Search], Found | None]] = {
    "module": find_name,
    "name": find_name,
    "attribute": find_attribute,
    "keyword": find_parameter,
    "arguments": find_parameter,
}


def read_releases(run: Run) -> None:
    tables = load_tables(run.api_history) if run.api_history else {}
    for group in alike_errors(run.tracebacks):
        facts = _facts_of(group[0][1], tables, run)
        for _, raised in group:
            raised.facts = raised.facts | facts


def _facts_of(raised: Raised, tables: Mapping[str, Table], run: Run) -> dict[str, str]:
    job, misfit = run.profile.facts, misfit_of(raised)
    if misfit is None:
        found = find_model_type(raised, tables, job)
        return _facts(found, job, True) if found else {}
    if misfit.kind not in _FINDERS or "shadow.module" in raised.facts:
        return {}
    known = {name for framework in run.frameworks for name in framework.packages}
    search = Search(raised, misfit, tables, job, run.setup, known)
    found = _FINDERS[misfit.kind](search)
    if found is None:
        is_named = "misfit.nearest" in raised.facts or "misfit.renamed" in raised.facts  # by the installed source
        nearest = None if is_named else nearest_parameter(search)
        return _owner(search) | ({"misfit.nearest": nearest} if nearest else {})
    return _facts(found, job, bool(misfit.module) or search.is_shown(found.history.package))


def _facts(found: Found, job: Mapping[str, str], is_shown: bool) -> dict[str, str]:
    history, change = found.history, found.change
    installed = job.get(f"version.{history.package}")
    new_name, new_module = history.successor(installed) if change.kind == "removed" else (None, None)
    facts = {
        "package": history.package,
        "kind": found.kind,
        "name": history.name.rpartition(".")[2] if found.kind == "model" else history.name,
        "owner": history.owner,
        "change": found.demand or change.kind,
        "release": change.release,
        "first": change.first,
        "back": change.back,
        "installed": installed,
        "requirement": change.requirement,
        "new_name": new_name,
        "new_module": new_module,
        "new_call": found.new_call,
        "old_name": history.old_name if found.change.kind == "added" else None,
        "assumed": "true" if found.is_assumed else None,
        "is_certain": "true" if installed and is_shown and not found.is_assumed else None,
        "is_passed_on": "true" if found.is_passed_on else None,
        "overrider": found.overrider,
    }
    return {f"api.{name}": value for name, value in facts.items() if value}


def _owner(search: Search) -> dict[str, str]:
    """For a name with no history: whose class or function it is, the user's or the one library's that exports it."""
    if search.misfit.module:
        return _export(search)
    owner = search.misfit.owner.partition(".")[0]
    if search.own_code.defines(owner):
        return {"misfit.is_own": "true"}
    packages = [
        table.package
        for table in search.tables_with(owner)
        if table.exports(owner) and (is_distinctive(owner) or search.is_running(table.package))
        if search.may_own(table.package, owner, False)
    ]
    is_on_self = f"self.{search.misfit.name}" in search.code and search.caller and search.caller.is_users
    return {"api.package": packages[0]} if len(packages) == 1 and not is_on_self else {}


def _export(search: Search) -> dict[str, str]:
    """Whether a name that failed to import is the library's at all. The table lacks those of compiled modules."""
    table, name = search.tables.get(search.misfit.owner), search.misfit.name
    if table is None or search.raised.name != "ImportError" or table.package in _COMPILED or name.startswith("_"):
        return {}
    return {"api.is_exported" if table.exports(name) else "api.is_unknown": "true"}
