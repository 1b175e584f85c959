"""The tools. A model reads their docstrings and their parameters' descriptions, which package.json repeats.

None runs a command, writes to the project or opens a connection. Each raises InputError for what cannot be used.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

from pydantic import Field

from firstfault.api import diagnosing
from firstfault.api.explaining import search_topics, topics_named
from firstfault.api.linting import may_be_project
from firstfault.api.reports import Progress
from firstfault.api.unattended import Code, masked, readable_path
from firstfault.render.article import article_on
from firstfault.tools import results
from firstfault_engine.errors import InputError
from firstfault_engine.model.report import Report

_QUERY_LIMIT = 2_000

Logs = Annotated[
    Sequence[str], Field(description="One job's log files, folders or archives. Give those of all ranks and nodes.")
]
Text = Annotated[str, Field(description="The job's output itself, where it is in no file.")]
Source = Annotated[str, Field(description="The folder of the job's code. The project by default.")]
Paths = Annotated[Sequence[str], Field(description="Python files, notebooks or folders. The project by default.")]
AssumeFp16 = Annotated[bool, Field(description="Treat every model as running in fp16.")]


class Toolbox:
    """Relative paths start at `folder`. The other arguments are an editor's settings."""

    def __init__(
        self, folder: Path, progress: Progress | None = None, assume_fp16: bool = False, python: Path | None = None
    ) -> None:
        self._folder = folder
        self._project = folder if may_be_project(folder) else None
        self._progress = progress
        self._assume_fp16 = assume_fp16
        self._python = python

    def by_name(self) -> dict[str, Callable[..., results.Result]]:
        return {"diagnose": self.diagnose, "lint": self.lint, "explain": self.explain, "patches": self.patches}

    def diagnose(
        self,
        logs: Logs = (),
        text: Text = "",
        source: Source = "",
        against: Annotated[
            str, Field(description="The logs or JSON report of an earlier run that failed, to see if a fix worked.")
        ] = "",
        exit_code: Annotated[int | None, Field(description="The job's exit code, if it has ended.")] = None,
        python: Annotated[
            str, Field(description="The job's interpreter or environment, whose packages are read as files.")
        ] = "",
    ) -> results.Diagnosis:
        """Finds the first fault of a PyTorch run that crashed, hung, turned NaN or does not learn.

        Use it in place of reading logs: it reads any size and all ranks. Give logs or text. It returns the cause, how
        sure that is, the line to change, and a brief with the log's telling lines.
        """
        return results.diagnosis(self._report(logs, text, self._source(source), against, exit_code, python))

    def lint(self, paths: Paths = (), assume_fp16: AssumeFp16 = False) -> results.Findings:
        """Checks saved PyTorch code for fp16 overflows and mistakes in training loops, without running it.

        It follows dtypes across the project's files. Use it after changing a model, or to look for the source of a NaN.
        """
        return results.findings(masked(self._code(paths, assume_fp16).lint(self._progress)), self._folder)

    def explain(
        self,
        query: Annotated[str, Field(description="A failure's id, a lint rule, an error message or a few words.")],
    ) -> results.Topics:
        """Looks up a known PyTorch failure or a lint rule: how it comes about, how to confirm it and how to fix it."""
        if not (query := query.strip()):
            raise InputError("give an id, an error message or a few words")
        if len(query) > _QUERY_LIMIT:
            raise InputError(
                "that is too long to look up: give the error's line, or give all of it to diagnose as text"
            )
        found = topics_named(query, self._folder) or search_topics(query, self._folder)
        return results.topics([article_on(topic) for topic in found])

    def patches(
        self,
        logs: Logs = (),
        text: Text = "",
        source: Source = "",
        paths: Paths = (),
        unsafe: Annotated[bool, Field(description="For lint, also fixes that change kernels or dtypes.")] = False,
        assume_fp16: AssumeFp16 = False,
    ) -> results.Patches:
        """Returns firstfault's fixes as unified diffs, and applies none.

        With logs or text, they are those for that failed run. Otherwise they are those for lint's warnings in paths.
        """
        if not (logs or text):
            fixes = self._code(paths or ([source] if source else []), assume_fp16).fixes(unsafe)
            return results.patches_of_lint(masked(fixes), self._folder, unsafe)
        if paths:
            raise InputError("paths are for lint's fixes: with logs or text, give the code as source")
        if (folder := self._source(source)) is None:
            raise InputError("give the folder of the job's code as source")
        return results.patches_of_report(self._report(logs, text, folder), folder)

    def _report(
        self,
        logs: Sequence[str],
        text: str,
        source: Path | None,
        against: str = "",
        exit_code: int | None = None,
        python: str = "",
    ) -> Report:
        if bool(logs) == bool(text):
            raise InputError("give either logs or text")
        earlier, interpreter = (self._path(given) if given else None for given in (against, python))
        if text:
            return diagnosing.diagnose_text(
                text, source=source, python=interpreter, exit_code=exit_code, against=earlier
            )
        files = [self._path(log) for log in logs]
        return diagnosing.diagnose(
            files, source=source, python=interpreter, progress=self._progress, exit_code=exit_code, against=earlier
        )

    def _source(self, given: str) -> Path | None:
        return self._path(given) if given else self._project

    def _code(self, paths: Sequence[str], assume_fp16: bool) -> Code:
        if not paths and self._project is None:
            raise InputError(f"give paths: {self._folder} is no project")
        files = [self._path(path) for path in paths or ["."]]
        return Code(files, self._folder, assume_fp16 or self._assume_fp16, self._python)

    def _path(self, given: str) -> Path:
        return readable_path(given, self._folder)
