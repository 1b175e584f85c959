"""Tells why the value under a warning is fp16, what a fix asks for, and why one is not offered."""

from pathlib import Path

from lsprotocol import types

from firstfault.api.explaining import lint_rules
from firstfault.lsp.checking import Checker
from firstfault.lsp.documents import Documents
from firstfault.render.findings import position, short_title, why_not
from firstfault.render.markdown import escape
from firstfault_engine.model.findings import Finding


def hover(checker: Checker, params: types.HoverParams, with_trail: bool, as_markdown: bool) -> types.Hover | None:
    place = types.Range(params.position, params.position)
    if not checker.shows_warning_at(params.text_document.uri, place):
        return None
    for finding, diagnostic in checker.located(params.text_document.uri, place):
        if diagnostic.range.start <= params.position <= diagnostic.range.end:
            kind = types.MarkupKind.Markdown if as_markdown else types.MarkupKind.PlainText
            text = _explanation(finding, checker.documents, with_trail, as_markdown)
            return types.Hover(types.MarkupContent(kind, text), diagnostic.range)
    return None


def _explanation(finding: Finding, documents: Documents, with_trail: bool, as_markdown: bool) -> str:
    summary = next(rule.summary for rule in lint_rules() if rule.name == finding.rule)
    steps = []
    for number, item in enumerate(finding.related if with_trail else [], 1):
        label = position(item.model_copy(update={"path": Path(item.path).name}))
        fragment = f"#L{item.line}" if item.cell is None else ""  # a cell's URI has a fragment of its own
        linked = f"[{escape(label)}](<{documents.uri_of(item.path, item.cell)}{fragment}>): {escape(item.message)}"
        steps.append(f"{number}. {linked}" if as_markdown else f"{number}. {label}: {item.message}")
    unknown = "Nothing in the project shows this value's precision. In fp32 or bf16 it is safe."
    body = "\n".join(steps) if finding.related or finding.severity == "warning" else unknown
    heading = f"**{finding.rule}**: {escape(summary)}" if as_markdown else f"{finding.rule}: {summary}"
    notes = [f"Fix: {fix.title}." for fix in finding.fixes if short_title(fix) != fix.title]  # the menu has no room
    notes += map(why_not, finding.withheld)
    return "\n\n".join(filter(None, [heading, body, *(map(escape, notes) if as_markdown else notes)]))
