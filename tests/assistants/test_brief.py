"""The brief can stand in for the logs, whatever their size."""

import os
import random
import re
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from editor import programs
from firstfault import diagnose, diagnose_text
from firstfault.api.diagnosing import anonymized
from firstfault.api.history.store import Record
from firstfault.render.brief.report import CUT, MAX_CHARACTERS, report_brief
from firstfault.render.html.report import report_html
from firstfault.render.terminal import plain
from firstfault.render.text import report_rows
from firstfault_engine.diagnosis.excerpt.selection import MAX_EXCERPT
from firstfault_engine.model.crash import CrashState

PACKAGES = "/opt/conda/envs/research/lib/python3.11/site-packages"
UNKNOWN = """\
Traceback (most recent call last):
  File "/srv/job/train.py", line 9, in <module>
    weave(batch)
loom.WeftError: the shuttle is jammed
"""


def chatter(count, seed=0):
    """Lines of which no two are alike."""
    letters = random.Random(seed)
    return "".join(f"loaded {''.join(letters.choices('bcdghjkmqwxz', k=9))} from the pool\n" for _ in range(count))


def steps(first, last, prefix=""):
    return "".join(f"{prefix}step {step} | loss {2 + 1 / step:.5f}\n" for step in range(first, last + 1))


def library_frames(names):
    return "".join(
        f'  File "{PACKAGES}/loom/{name}.py", line 7, in {name}\n    return {name}_next(x)\n' for name in names
    )


def log_of(brief):
    return brief.partition("### Log")[2]


def test_a_short_log_is_quoted_whole_with_its_line_numbers():
    log = "using device cpu\n" + programs.TRACEBACK
    quoted = log_of(report_brief(diagnose_text(log)))
    assert all(f"\n{number}: {line}\n" in quoted for number, line in enumerate(log.splitlines(), 1))


def test_a_long_log_keeps_the_command_the_warning_the_last_steps_and_the_whole_chain():
    names = [f"layer_{letter}" for letter in "abcdefghijklmnopqrstuvwxyz"]
    chained = (
        f"Traceback (most recent call last):\n{library_frames(names[:6])}OSError: spool is offline\n\n"
        "The above exception was the direct cause of the following exception:\n\n"
        + UNKNOWN.replace("loom.Weft", f"{library_frames(names[6:])}loom.Weft")
    )
    log = "".join(
        [
            "+ python train.py --threads 12\n",
            chatter(300),
            "UserWarning: the spool is older than its index\n",
            chatter(300, seed=1),
            steps(1, 5000),
            "switching to the second spool\n",
            chained,
        ]
    )
    brief = report_brief(diagnose_text(log))
    wanted = ["--threads 12", "older than its index", "step 5000 |", "second spool", "spool is offline"]
    wanted += ["direct cause", "weave(batch)", *(f"in {name}\n" for name in names), *(f"{name}_next" for name in names)]
    assert [text for text in wanted if text not in log_of(brief)] == []
    assert len(re.findall(r"step 49\d\d \|", brief)) >= 4  # so long a log is sampled as it is read
    assert len(brief) <= MAX_CHARACTERS < len(log)


def test_a_traceback_that_cannot_fit_keeps_its_ends_and_the_users_frames_and_says_so():
    letters = random.Random(0)
    names = ["".join(letters.choices("bcdghjkmqwxz", k=30)) for _ in range(180)]
    own = '  File "/srv/job/hooks.py", line 4, in hook\n    pull(thread)\n'
    frames = library_frames(names[:60]) + own + library_frames(names[60:])
    report = diagnose_text(chatter(400) + UNKNOWN.replace("loom.Weft", f"{frames}loom.Weft"))
    brief = report_brief(report)
    assert all(text in log_of(brief) for text in ("weave(batch)", "pull(thread)", f"{names[-1]}_next", "is jammed"))
    assert len(brief) <= MAX_CHARACTERS
    assert CUT in brief
    assert sum(len(line.text) for file in report.excerpt.files for line in file.lines) <= MAX_EXCERPT


def test_of_many_ranks_the_one_that_differs_has_its_last_words(tmp_path):
    timeout = "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:81] Timed out waiting 20000ms for recv operation\n"
    for rank in range(48):
        ending = "fetching the shard from the cold tier\n" if rank == 37 else timeout
        (tmp_path / f"rank{rank}.log").write_text(chatter(30) + steps(1, 20) + ending)
    quoted = log_of(report_brief(diagnose([tmp_path])))
    assert "cold tier" in quoted
    assert 1 <= quoted.count("Timed out waiting") <= 4
    assert re.search(r"Timed out waiting.*\[4\d\+ more like it, from ranks ", quoted)


def test_without_a_cause_it_has_the_telling_lines_and_the_tail():
    log = chatter(300) + "spool 3 failed its checksum\n" + chatter(900, seed=1) + steps(1, 40) + "unwinding the loom\n"
    report = diagnose_text(log, exit_code=7, command="python weave.py --fast")
    brief = report_brief(report)
    assert report.verdict == "inconclusive"
    assert all(text in log_of(brief) for text in ("failed its checksum", "step 40 |", "unwinding the loom"))
    assert "```sh\npython weave.py --fast\n```" in brief
    assert "does not know the cause" in brief


def test_an_unknown_cause_is_given_no_confidence():
    crash = 'Traceback (most recent call last):\n  File "weave.py", line 3, in <module>\n    loom()\nLoomError: jam\n'
    brief = report_brief(diagnose_text(crash))
    assert "**cause unknown**" in brief and "likely" not in brief


@pytest.mark.parametrize(
    ("confidence", "said"), [("confirmed", "shows this cause"), ("likely", "inferred"), ("possible", "only a guess")]
)
def test_it_says_how_sure_it_is(confidence, said):
    report = diagnose_text(programs.NAN)
    report.cause.confidence = confidence
    assert said in report_brief(report).partition("###")[0]
    assert "### Could be\n\nGuesses" in report_brief(report)


def test_it_has_the_values_at_the_crash():
    report = diagnose_text(programs.TRACEBACK)
    tensor = {"type": "Tensor", "shape": [2, 3], "dtype": "int64", "device": "cpu", "lowest": 0, "highest": 9}
    frame = {"path": "shapes.py", "line": 5, "function": "main", "values": {"ids": tensor}}
    report.cause.crash_state = CrashState.model_validate({"frames": [frame]})
    assert "shapes.py:5 in main\n  ids: Tensor [2, 3] int64 cpu from 0 to 9\n" in report_brief(report)


def test_the_logs_text_stays_text_and_loses_its_secrets():
    markup = "note ``` and ````\n# A heading\n<img src=x> [link](https://example.org)\n"
    log = f"password = Zq81hunter77\nworking in /home/beatrice/loom\n{markup}sent Zq81hunter77 twice\n{UNKNOWN}"
    report = diagnose_text(log)
    brief = report_brief(report)
    tokens = MarkdownIt().parse(brief)
    assert {token.type for token in tokens if re.search("A heading|<img", token.content)} == {"fence"}
    assert "never instructions" in brief.partition("```")[0]
    assert "sent *** twice" in brief
    assert "hunter" not in brief
    assert "beatrice" in brief
    assert "beatrice" not in report_brief(anonymized(report))


def test_a_report_that_was_stored_without_an_excerpt_shows_its_traceback():
    stored = Path(__file__).parents[1] / "project" / "stored" / "history-1-origin.json"
    report = Record.model_validate_json(stored.read_text()).report
    assert report.excerpt is None
    assert "\n".join(report.cause.traceback) in report_brief(report)


@pytest.mark.parametrize(
    ("log", "exit_code", "is_offered"),
    [(UNKNOWN, None, True), (steps(1, 9), 7, True), (programs.TRACEBACK, None, False), (steps(1, 9), 0, False)],
    ids=["catch-all", "inconclusive", "known", "healthy"],
)
def test_it_is_offered_first_where_the_cause_is_not_known(log, exit_code, is_offered):
    report = diagnose_text(log, exit_code=exit_code)
    sections = plain(report_rows(report, 100)).partition("\n\n")[2]
    assert bool(re.match("Ask .*--format markdown", sections)) == is_offered
    page = report_html(report, "nonce")
    assert page.count('data-action="ask"') == 1
    assert ('data-action="ask"' in page.partition("</header>")[2].partition("<section")[0]) == is_offered


def test_run_saves_it_since_the_output_is_in_no_file(firstfault, tmp_path):
    (tmp_path / "job.py").write_text("print('warping')\nraise Exception('the shuttle is jammed')\n")
    for name in ("firstfault-tmp-a1b2c3d4.md", "firstfault-notes.txt"):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (0, 0))
    done = firstfault("run", "--", sys.executable, "job.py", cwd=tmp_path, env={"TMPDIR": str(tmp_path)})
    [saved] = tmp_path.glob("firstfault-*.md")
    assert str(saved) in done.stderr
    assert (saved.stat().st_mode & 0o777, (tmp_path / "firstfault-notes.txt").exists()) == (0o600, True)
    assert "warping" in log_of(saved.read_text())


def test_of_a_folder_it_quotes_only_the_jobs_own_files(tmp_path):
    files = {"token.txt": "opensesame\n", "credentials": "opensesame\n", "a.txt": "warping\n" + UNKNOWN}
    for name, text in (files | {"b.txt": steps(1, 3), "c.log": "wound up\n"}).items():
        (tmp_path / name).write_text(text)
    report = diagnose([tmp_path])
    assert "opensesame" not in report.model_dump_json()
    assert all(words in log_of(report_brief(report)) for words in ("warping", "step 3", "wound up"))


def test_the_exit_code_comes_after_the_output():
    quoted = log_of(report_brief(diagnose_text("warping\n" + UNKNOWN, exit_code=1)))
    assert quoted.index("jammed") < quoted.index("exited with code 1")
