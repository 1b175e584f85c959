"""A lint rule as a page."""

from firstfault.render.article import Article
from firstfault.render.html.page import Content, block, page, prose, section, tag


def rule_html(article: Article, nonce: str | None = None) -> str:
    chips = tag("div", tag("span", article.name, class_="chip tone"), article.subtitle, class_="row muted")
    paragraphs = [tag("p", prose(" ".join(paragraph.split()))) for paragraph in article.paragraphs]
    body: list[Content] = [tag("header", chips, tag("h1", prose(article.title)), paragraphs)]
    body += [section(title, [block(item.code) for item in items]) for title, items in article.sections.items()]
    off = (
        f"For one line, add `# firstfault: ignore[{article.name}]` to it. For a project, add the rule to `ignore` under"
        " `[tool.firstfault]` in its pyproject.toml. The light bulb offers both."
    )
    body.append(section("Turning it off", tag("p", prose(off))))
    return page(f"firstfault: {article.name}", body, nonce)
