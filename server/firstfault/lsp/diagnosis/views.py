"""Builds what the editor shows: the lists of the sidebar and the pickers, and the pages."""

from firstfault.api.explaining import lint_rules
from firstfault.api.history.repairs import with_current_repairs
from firstfault.api.history.store import History, Record, write_privately
from firstfault.api.recent_logs import find_recent_logs
from firstfault.api.suspects import rules_to_ask
from firstfault.lsp.background import in_thread
from firstfault.lsp.checking import Checker
from firstfault.lsp.client import Client
from firstfault.lsp.diagnosis.applying import Applying
from firstfault.lsp.diagnosis.messages import Item, Message, Page, PageAddress, Query, Run
from firstfault.lsp.diagnosis.places import first_place
from firstfault.lsp.diagnosis.standing import marks_of, row_of, sequel_of, tone_of, when
from firstfault.lsp.diagnosis.suspect_search import SuspectSearches
from firstfault.render.article import one_line, rule_article
from firstfault.render.brief.report import report_brief
from firstfault.render.html.entry import entry_html
from firstfault.render.html.report import report_html
from firstfault.render.html.rule import rule_html
from firstfault.render.words import plain_headline
from firstfault_engine.errors import InputError
from firstfault_engine.model.entry import Entry

_TAB_CHARACTERS = 40


class Views:
    def __init__(
        self, client: Client, checker: Checker, history: History, searches: SuspectSearches, applying: Applying
    ) -> None:
        self._client = client
        self._checker = checker
        self._history = history
        self._searches = searches
        self._applying = applying

    async def history(self, params: Message) -> list[Run]:
        return [self._row(record) for record in self._history.newest_first()]

    async def catalogue(self, params: Query) -> list[Item]:
        catalogue = await in_thread(self._checker.session.catalogue)
        if params.query.strip():
            return [_entry_item(entry) for entry in await in_thread(catalogue.search, params.query)]
        return sorted(map(_entry_item, catalogue.entries), key=lambda item: (item.group, item.label.lower()))

    async def recent_logs(self, params: Message) -> list[Item]:
        folders = self._checker.session.folders
        logs = await self._client.with_progress(
            "Looking for logs", lambda work: find_recent_logs(folders, work.progress)
        )
        return [Item(id=str(log.path), label=log.name, description=f"{when(log.time)} · {log.size}") for log in logs]

    async def page(self, params: PageAddress) -> Page:
        if params.kind == "rule":
            rule = next((rule for rule in lint_rules() if rule.name == params.id), None)
            if rule is None:
                raise InputError(f"There is no rule {params.id}.")
            return Page(title=rule.name, html=rule_html(rule_article(rule), params.nonce))
        if params.kind == "entry":
            entry = (await in_thread(self._checker.session.catalogue)).get(params.id)
            if entry is None:
                raise InputError(f"The catalogue has no entry {params.id}.")
            return Page(title=_tab_title(_entry_item(entry).label), html=entry_html(entry, params.nonce))
        record = self._history.get(params.id)
        self._searches.start(record)  # an earlier server may have stopped half way
        if record.fixes:
            await self._searches.relocate(record)
        subject = f"{record.subject} · {when(record.time)}"
        is_searching = record.awaits_search and bool(rules_to_ask(record.report))
        fixes = self._applying.notices(record)
        report = with_current_repairs(self._checker.synced(), record)
        repeats = [] if tone_of(record) == "fixed" else self._repeats(record)
        can_rerun = self._client.trusted and record.rerun_command is not None
        html = report_html(report, params.nonce, subject, repeats, fixes, is_searching, sequel_of(record), can_rerun)
        marks = list(marks_of(self._checker.synced(), record, bool(fixes)))
        title = f"{'Fixed: ' * (tone_of(record) == 'fixed')}{plain_headline(record.report)}"
        place = first_place(self._checker.synced(), record)
        return Page(title=_tab_title(title), html=html, marks=marks, place=place)

    async def show_markdown(self, record_id: str) -> None:
        """Shows the report as a Markdown file, for clients that have no webview."""
        report, file = self._history.get(record_id).report, self._history.file(record_id, ".md")
        write_privately(file, report_brief(report))
        await self._client.show_file(file, otherwise=f"{plain_headline(report)}. The report is in {file}")

    def _row(self, record: Record) -> Run:
        return row_of(record, [*self._repeats(record), *(notice.text for notice in self._applying.notices(record))])

    def _repeats(self, record: Record) -> list[str]:
        earlier = self._history.earlier_like(record)
        times = "once" if len(earlier) == 1 else f"{len(earlier)} times"
        return [f"The same failure came {times} before, most recently {when(earlier[0].time)}."] if earlier else []


def _tab_title(title: str) -> str:
    return title if len(title) <= _TAB_CHARACTERS else f"{title[: _TAB_CHARACTERS - 1].rstrip()}…"


def _entry_item(entry: Entry) -> Item:
    label, mechanism = one_line(entry.title), one_line(entry.mechanism)
    return Item(id=entry.id, label=label, description=entry.category, detail=mechanism, group=entry.category)
