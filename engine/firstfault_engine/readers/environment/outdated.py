"""Says what the installed source has in place of a missing name or keyword, and what else in the project it breaks."""

import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from firstfault_engine.analysis.discovery import walk
from firstfault_engine.model.report import OutdatedUse
from firstfault_engine.model.run import Run
from firstfault_engine.model.traceback import Raised
from firstfault_engine.readers.environment.files import text_of
from firstfault_engine.readers.environment.locating import verified_file
from firstfault_engine.readers.environment.misfits import Misfit
from firstfault_engine.readers.environment.packages import Environment
from firstfault_engine.readers.environment.source.modules import InstalledSource, Source
from firstfault_engine.readers.environment.source.past import Past
from firstfault_engine.readers.environment.source.renames import renamed
from firstfault_engine.readers.environment.source.signatures import Signature, signature_of
from firstfault_engine.readers.environment.source.uses import Break, Uses, related_packages

MAX_PROJECT_FILES = 300  # of those that mention the package
MAX_SIGNATURE = 400  # characters


class Lookup:
    """One error, put to the source of one environment."""

    def __init__(self, environment: Environment, run: Run, is_jobs: bool) -> None:
        """`is_jobs` says that the job is known to have run in it."""
        self._environment, self._setup, self._is_jobs = environment, run.setup, is_jobs
        self._past = Past(run.api_history, environment)
        self._installed = InstalledSource(environment)

    def explain(self, raised: Raised, misfit: Misfit) -> bool:
        """Adds to `raised` what the source shows. Returns whether that source would give the same error."""
        frame = misfit.frames[0] if misfit.frames else None
        file = verified_file(frame, self._setup, self._environment) if frame else None
        uses = Uses(self._installed, self._source(file), self._past) if file else None
        found = None
        if uses and frame and misfit.kind == "arguments":
            signature = next((each for _, each in uses.calls_of(frame.line, misfit.owner)), None)
            if signature and self._is_jobs:
                self._say_signature(raised, signature)
        elif uses and frame and misfit.kind == "keyword":
            found = uses.refused_keyword(frame.line, misfit.owner, misfit.name)
        elif uses and frame and misfit.module:
            found = uses.missing_name(frame.line, misfit.owner, misfit.name or misfit.owner.rpartition(".")[2])
        elif self._is_jobs and misfit.kind == "keyword":
            found = self._keyword_by_name(misfit)
        if found:
            self._say(raised, found)
        if found and frame and file and frame.is_users:
            self._list_uses(raised, found, file)
        return found is not None

    def _source(self, file: Path) -> Source:
        folder = next((each for each in self._environment.folders if file.is_relative_to(each)), None)
        name = ".".join(file.relative_to(folder).with_suffix("").parts).removesuffix(".__init__") if folder else ""
        return Source(name, file, text_of(file) or "")

    def _keyword_by_name(self, misfit: Misfit) -> Break | None:
        """For a call whose file is not here: looks for its class or function at the top of the likely packages."""
        owner, _, method = misfit.owner.partition(".")
        stated = (frame.package for frame in misfit.frames)
        for package in dict.fromkeys(filter(None, [*stated, *self._package_with(owner)])):
            callee = self._installed.resolve(f"{package}.{owner}")
            found = signature_of(self._installed, callee, method or "__init__") if callee else None
            if found and misfit.name not in found.parameters:
                known = self._past.new_keyword(found, misfit.name)
                rename = renamed(misfit.name, found.parameters, found.source.text, known)
                return Break(package, found.name, misfit.name, 0, 0, misfit.name, rename, found)
        return None

    def _package_with(self, name: str) -> Iterator[str]:
        """Yields the one package whose top level mentions a name, if just one does."""
        modules = (self._installed.module(each.replace("-", "_")) for each in self._environment.packages)
        mentioning = [module.name for module in modules if module and module.mentions(name)]
        yield from mentioning if len(mentioning) == 1 else []

    def _say(self, raised: Raised, found: Break) -> None:
        package = self._environment.owner_of(found.package)
        where = "" if self._is_jobs else f", as installed in {self._environment.prefix}"
        raised.observations.append(f"In {package or found.package}{where}, {_note(found)}.")
        raised.facts["provider"] = package.name if package else found.package
        if package and self._is_jobs:
            raised.facts["provider.version"] = package.version
        if found.home:
            raised.facts["misfit.home"] = found.home
        elif found.rename:
            raised.facts["misfit.renamed" if found.rename.is_certain else "misfit.nearest"] = found.rename.new
        if found.signature and not (found.rename and found.rename.is_certain):
            self._say_signature(raised, found.signature)

    def _say_signature(self, raised: Raised, signature: Signature) -> None:
        package = self._environment.owner_of(signature.source.name)
        if package:
            raised.facts.setdefault("provider", package.name)
        shown = str(signature)
        shown = shown if len(shown) <= MAX_SIGNATURE else shown[:MAX_SIGNATURE].rpartition(", ")[0] + ", …)"
        raised.observations.append(f"The installed signature is `{shown}`.")

    def _list_uses(self, raised: Raised, failed: Break, file: Path) -> None:
        first = [self._use(failed, self._source(file))] if failed.line else []
        packages = related_packages(self._installed, failed)
        others: list[OutdatedUse] = []
        sources = map(self._source, chain([file], self._project_files(file)))
        for count, source in enumerate(each for each in sources if any(map(each.mentions, packages))):
            if count == MAX_PROJECT_FILES:
                self._environment.problems.append(f"only {count} of the project's files were checked against it")
                break
            breaks = Uses(self._installed, source, self._past).breaks(packages)
            others += sorted((self._use(each, source) for each in breaks), key=lambda use: (use.line, use.column))
        by_place = {(use.local_path, use.line, use.column): use for use in reversed([*first, *others])}
        raised.outdated = [use for use in [*first, *others] if by_place[use.local_path, use.line, use.column] is use]
        raised.origin = first[0].location if first else None

    def _project_files(self, failed: Path) -> Iterator[Path]:
        source = self._setup.source
        if not (source and Path(os.path.realpath(failed)).is_relative_to(os.path.realpath(source))):
            return
        files = (file for some in walk(source, source, (), {}) for file in some if file.suffix == ".py")
        yield from (file for file in files if os.path.realpath(file) != os.path.realpath(failed))

    def _use(self, found: Break, source: Source) -> OutdatedUse:
        code = source.text.split("\n")[found.line - 1]
        column = len(code.encode()[: found.column].decode(errors="replace"))
        is_exact = found.rename and found.rename.is_certain and code.startswith(found.old, column)
        real, root = Path(os.path.realpath(source.path)), os.path.realpath(self._setup.source or Path.cwd())
        return OutdatedUse(
            path=real.relative_to(root).as_posix() if real.is_relative_to(root) else str(source.path),
            local_path=str(source.path),
            line=found.line,
            column=column,
            code=code.strip(),
            old=found.old,
            new=found.rename.new if found.rename and is_exact else None,
            note=_note(found) + (": remove it" if found.signature and not (found.rename or found.home) else ""),
        )


def _note(found: Break) -> str:
    lack = f"{found.owner} {'takes' if found.signature else 'has'} no `{found.name}`"
    if found.home:
        return f"{lack}: it is in `{found.home}`"
    if found.rename:
        return f"{lack}: {'it is called' if found.rename.is_certain else 'the nearest is'} `{found.rename.new}`"
    return lack
