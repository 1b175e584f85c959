"""Registers diagnosis: `firstfault/*` requests for the extension, and commands for any other client."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, get_type_hints

from pygls.exceptions import JsonRpcException
from pygls.lsp.server import LanguageServer

from firstfault.lsp.actions import Actions
from firstfault.lsp.checking import Checker
from firstfault.lsp.client import Client
from firstfault.lsp.diagnosis.applying import Applying
from firstfault.lsp.diagnosis.chat import ChatTools
from firstfault.lsp.diagnosis.diagnoser import Diagnoser
from firstfault.lsp.diagnosis.jobs import Jobs
from firstfault.lsp.diagnosis.messages import Input, Message, Storage, to_json
from firstfault.lsp.diagnosis.report_actions import ReportActions
from firstfault.lsp.diagnosis.reruns import Reruns
from firstfault.lsp.diagnosis.terminals import Terminals
from firstfault.lsp.diagnosis.views import Views
from firstfault_engine.errors import Cancelled, InputError

_REQUEST_FAILED = -32803
_Params = TypeVar("_Params", bound=Message)


def register_diagnosis(server: LanguageServer, client: Client, checker: Checker, actions: Actions) -> Applying:
    """Builds and registers the handlers. Returns the one that must be told when a file changes."""
    diagnoser = Diagnoser(client, checker)
    jobs = Jobs(client, diagnoser)
    terminals = Terminals(checker, diagnoser, jobs, Reruns(client, diagnoser.history))
    applying = Applying(client, checker, actions, diagnoser.history)
    actions.repairs_at = applying.repairs_at
    views = Views(client, checker, diagnoser.history, diagnoser.searches, applying)
    report_actions = ReportActions(client, checker, diagnoser.history, diagnoser.searches, applying)

    async def open_storage(params: Storage) -> None:
        await diagnoser.open_storage(params.path)
        jobs.resume(params.path / "jobs")

    async def show_diagnosis(params: Input) -> None:
        await views.show_markdown((await diagnoser.diagnose(params)).id)

    requests: dict[str, Callable[[Any], Awaitable[object]]] = {
        "openStorage": open_storage,
        "diagnose": diagnoser.diagnose,
        "follow": diagnoser.follow,
        "sample": diagnoser.sample,
        "forget": diagnoser.forget,
        "commandOutput": terminals.read,
        "terminalClosed": terminals.close,
        "diagnoseTerminal": terminals.diagnose,
        "errorLink": terminals.link,
        "history": views.history,
        "catalogue": views.catalogue,
        "recentLogs": views.recent_logs,
        "page": views.page,
        "act": report_actions.act,
        "verifyFix": report_actions.verify_fix,
        "probeFile": report_actions.probe_file,
        "fixProject": report_actions.fix_project,
        "callTool": ChatTools(client, checker, diagnoser.history, diagnoser.searches).call,
    }
    for name, handle in requests.items():
        server.feature(f"firstfault/{name}")(_request(handle))
    server.command("firstfault.diagnose")(_command(diagnoser.diagnose))
    server.command("firstfault.showDiagnosis")(_command(show_diagnosis))
    logging.getLogger("pygls.protocol.json_rpc").addFilter(_is_worth_logging)
    return applying


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Whether it is more than a refused request, which is an answer and needs no traceback in the log."""
    return getattr(record.exc_info and record.exc_info[1], "code", None) != _REQUEST_FAILED


def _request(handle: Callable[[_Params], Awaitable[object]]) -> Callable[[object], Awaitable[object]]:
    """Checks the parameters against the handler's annotation, and turns refusals into one-line errors."""
    params_type: type[_Params] = get_type_hints(handle)["params"]

    async def answer(params: Any) -> object:
        try:
            return to_json(await handle(params_type.parse(params)))
        except Cancelled:
            return None
        except InputError as error:
            raise JsonRpcException(str(error), _REQUEST_FAILED) from None

    return answer


def _command(handle: Callable[[Input], Awaitable[object]]) -> Callable[..., Awaitable[object]]:
    """Wraps a handler as a command that takes one `Input` object, or paths, which are easier to type."""
    answer = _request(handle)

    async def run(_: LanguageServer, *arguments: object) -> object:
        is_object = len(arguments) == 1 and isinstance(arguments[0], dict)
        return await answer(arguments[0] if is_object else {"paths": arguments})

    return run
