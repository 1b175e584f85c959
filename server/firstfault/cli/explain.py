"""`firstfault explain`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from firstfault.render.article import Article
    from firstfault.render.terminal import Row

_MATCHES_SHOWN = 20


@click.command()
@click.argument("words", metavar="[ID|RULE|WORDS]...", nargs=-1)
def explain(words: tuple[str, ...]) -> int:
    """Show or search the known failures and the lint rules. With no words, lists all. Exits 1 when nothing matches."""
    from firstfault.api.explaining import all_topics, search_topics, topics_named
    from firstfault.render.article import article_on, article_rows
    from firstfault.render.terminal import show, width

    query = " ".join(words).strip()
    if not query:
        show(_index(list(map(article_on, all_topics()))))
        return 0
    named = topics_named(query)
    found = list(map(article_on, named or search_topics(query)))
    if not found:
        show([[(f"Nothing matches {query!r}. `firstfault explain` lists everything.", "")]])
        return 1
    if named or len(found) == 1:
        show([row for article in found for row in (*article_rows(article, width()), [])][:-1])
        return 0
    rest: list[Row] = [[(f"and {len(found) - _MATCHES_SHOWN} more; add a word to narrow them down", "dim")]]
    show([*_index(found[:_MATCHES_SHOWN]), *(rest if len(found) > _MATCHES_SHOWN else [])])
    return 0


def _index(articles: Sequence[Article]) -> Iterator[Row]:
    margin = max(len(article.name) for article in articles) + 2
    for article in articles:
        kind = article.subtitle.partition(";")[0]
        yield [(article.name.ljust(margin), "cyan"), (kind.ljust(13), "dim"), (article.title, "")]
