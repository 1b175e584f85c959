"""Answers the tools that the extension offers to the editor's chat."""

from pathlib import Path

from pydantic import ValidationError, validate_call

from firstfault.api.history.store import History
from firstfault.lsp.background import Work
from firstfault.lsp.checking import Checker
from firstfault.lsp.client import Client
from firstfault.lsp.diagnosis.messages import ToolAnswer, ToolCall
from firstfault.lsp.diagnosis.suspect_search import SuspectSearches
from firstfault.tools import results
from firstfault.tools.toolbox import Toolbox
from firstfault_engine.errors import InputError
from firstfault_engine.model.base import first_problem

LAST_FAILURE = "last_failure"


class ChatTools:
    def __init__(self, client: Client, checker: Checker, history: History, searches: SuspectSearches) -> None:
        self._client = client
        self._checker = checker
        self._history = history
        self._searches = searches

    async def call(self, params: ToolCall) -> ToolAnswer:
        if not self._client.trusted:
            raise InputError("firstfault offers no tools in an untrusted workspace.")
        if params.name == LAST_FAILURE:
            result: results.Result = await self._last_failure()
        else:
            result = await self._client.with_progress(f"Chat: {params.name}", lambda work: self._run(params, work))
        return ToolAnswer(text=result.model_dump_json())

    def _run(self, params: ToolCall, work: Work) -> results.Result:
        session = self._checker.session
        folder = next(iter(session.folders), Path.home())
        settings = session.settings_for(folder)
        tools = Toolbox(folder, work.progress, settings.assume_fp16, settings.python).by_name()
        if params.name not in tools:
            raise InputError(f"firstfault has no tool {params.name}.")
        try:
            return validate_call(tools[params.name])(**params.input)
        except ValidationError as error:
            raise InputError(results.refusal(ValueError(first_problem(error)))) from None
        except (InputError, OSError) as error:
            raise InputError(results.refusal(error)) from None

    async def _last_failure(self) -> results.PastDiagnosis:
        for record in self._history.newest_first():
            if record.is_bad:
                await self._searches.complete(record)
                return results.past_diagnosis(record.report, record.subject, record.time)
        raise InputError("firstfault has seen no failed run in this workspace. Give its logs to the diagnose tool.")
