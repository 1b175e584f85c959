"""A catalogue entry as a page."""

from firstfault.render.article import entry_article
from firstfault.render.html.page import Content, block, listing, page, prose, section, tag
from firstfault_engine.model.entry import Entry


def entry_html(entry: Entry, nonce: str | None = None) -> str:
    article = entry_article(entry)
    chips = tag("div", tag("span", article.name, class_="chip tone"), article.subtitle, class_="row muted")
    paragraphs = [tag("p", prose(paragraph)) for paragraph in article.paragraphs]
    body: list[Content] = [tag("header", chips, tag("h1", prose(article.title)), paragraphs)]
    for title, items in article.sections.items():
        rows: list[Content] = [[_text(item.text), block(item.code)] for item in items]
        if title == "Related" and nonce:
            rows = [_related(entry)]
        body.append(section(title, listing("ul", rows) if len(rows) > 1 else rows))
    if entry.sample:
        body.append(section("In a log", block(entry.sample)))
    return page(f"firstfault: {article.title}", body, nonce)


def _related(entry: Entry) -> Content:
    links = [tag("button", name, class_="link", data_action="entry", data_id=name) for name in entry.related]
    rules = entry.lint_rules and tag("p", f"Lint rules: {', '.join(entry.lint_rules)}", class_="muted")
    return [tag("div", links, class_="row related"), rules]


def _text(text: str) -> Content:
    is_reference = text.startswith("https://") and " " not in text
    return tag("a", text, href=text) if is_reference else prose(text)
