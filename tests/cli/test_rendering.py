import re
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from firstfault import Report
from firstfault.render.brief.report import MAX_CHARACTERS, report_brief
from firstfault.render.html.diff import diff_block
from firstfault.render.html.report import report_html
from firstfault.render.terminal import plain
from firstfault.render.text import report_rows
from firstfault.render.words import rank_list

MARKUP = '</pre>"><img src=x> ``<b>` [run](command:workbench.action.quit) ![i](x.png) <command:x> \x1b[2J\n```\n<i>'


def report_of(text, items=1):
    """A report with `text` in every field that a log can reach."""
    place = {"path": text, "line": 3, "function": text, "code": text, "package": text, "version": text}
    evidence = {"source": text, "line": 1, "text": text}
    cause = {
        "id": "x",
        "category": "crash",
        "confidence": "likely",
        "rank": 1,
        "host": text,
        "title": text,
        "explanation": text,
        "verify": text,
        "verify_note": text,
        "snippet": text,
        "location": place,
        "library_location": place,
        "evidence": [evidence] * items,
        "fix": [text] * min(items, 4),
        "traceback": [text] * items + ["KeyError: 'the end'"],
    }
    return Report.model_validate(
        {
            "verdict": "failure",
            "cause": cause,
            "missing": [text] * items,
            "notes": [text],
            "environment": {"gpu": text},
            "settings": {text: text},
            "resume": {"advice": text},
            "collateral": [{"id": "y", "title": text, "ranks": list(range(0, 1024, 2))}] * items,
            "timeline": [{"ranks": [1], "role": "initiator", "title": text, "time": text, "evidence": evidence}],
            "other_jobs": [{"name": text, "verdict": "failure", "title": text}] * items,
        }
    )


def elements(html):
    found = []
    parser = HTMLParser()
    parser.handle_starttag = lambda name, attributes: found.append((name, [key for key, _ in attributes]))
    parser.feed(html)
    return found


@pytest.mark.parametrize("nonce", [None, "abc"])
def test_log_text_makes_no_markup_in_html(nonce):
    page = report_html(report_of(MARKUP), nonce)
    harmless = elements(report_html(report_of("plain\nwords"), nonce))
    assert [item for item in elements(page) if item[0] != "code"] == [item for item in harmless if item[0] != "code"]
    assert ("<script" in page) == bool(nonce)
    assert "default-src &#x27;none&#x27;" in page


def test_log_text_makes_no_markup_in_markdown():
    names = {name for name, _ in elements(MarkdownIt().render(report_brief(report_of(MARKUP))))}
    assert names <= {"h2", "h3", "p", "strong", "ul", "ol", "li", "pre", "code"}


def test_log_text_sends_the_terminal_no_control_character():
    text = plain(report_rows(report_of(MARKUP), 100))
    assert "<img src=x>" in text
    assert "\x1b" not in text


def test_markdown_keeps_to_its_size_and_keeps_what_a_colleague_needs():
    text = report_brief(report_of("word " * 30, items=5000))
    assert len(text) <= MAX_CHARACTERS
    assert all(part in text for part in ("KeyError: 'the end'", "### Fix", "### Environment", "### Settings"))
    assert len(report_brief(report_of("word " * 100_000, items=20))) <= MAX_CHARACTERS


def test_text_says_when_it_holds_something_back():
    report = report_of("word", items=50)
    assert plain(report_rows(report, 100)).splitlines()[-1].startswith("More with --full")
    assert plain(report_rows(report, 100, full=True)).count("word:1") == 50


@pytest.mark.parametrize(
    ("lines", "marked"),
    [
        (["-net = load(name, dtype=torch.float16)", "+net = load(name, dtype=torch.float32)"], ["float16", "float32"]),
        (["-y = normalise(x, eps=small)", "+y = normalise(x.float(), eps=small)"], [".float()"]),
        (["-scores = q @ k.mT", "+out = attend(q, k, v)"], []),
        (["-y = normalise(x)", "-z = normalise(x)", "+y = normalise(w)"], []),
    ],
)
def test_a_diff_marks_a_small_change_in_a_line(lines, marked):
    diff = "\n".join(["--- a.py", "+++ a.py", "@@ -1 +1 @@", *lines])
    assert re.findall("<mark>(.*?)</mark>", diff_block(diff, "a.py")) == marked


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        ([], ""),
        ([3], "rank 3"),
        ([5, 0, 1, 2], "ranks 0–2, 5"),
        (range(0, 1024, 2), "ranks 0, 2, 4, 6, 8, 10, 12, 14, … (512 in all)"),
    ],
)
def test_ranks_are_listed_as_ranges(ranks, expected):
    assert rank_list(ranks) == expected
