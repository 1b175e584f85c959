import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

ZERO_DIVISION = """\
Traceback (most recent call last):
  File "/home/ada/proj/pkg/data.py", line 2, in mean
    return total / count
ZeroDivisionError: division by zero
"""


def test_text_reads_in_order_and_fits_one_screen(firstfault, sample_project):
    done = firstfault("diagnose", "failed_run.log", "--source", ".", cwd=sample_project, env={"COLUMNS": "120"})
    lines = done.stdout.splitlines()
    labels = [line[:11].strip() for line in lines[lines.index("") :] if line[:11].strip() and line[10] == " "]
    assert done.returncode == 1
    assert [label for label in labels if label in ("Where", "Evidence", "Fix", "Verify")] == [
        "Where",
        "Evidence",
        "Fix",
        "Verify",
    ]
    assert "step 10 | loss nan" in done.stdout
    assert len(lines) <= 40


def test_json_holds_the_contract(firstfault):
    done = firstfault("diagnose", "-", "--format", "json", stdin=ZERO_DIVISION)
    report = json.loads(done.stdout)
    assert (done.returncode, report["schema"], report["verdict"]) == (1, 1, "failure")
    cause = report["cause"]
    assert (cause["category"], cause["rank"], cause["host"], cause["step"]) == ("user-code", None, None, None)
    assert (cause["location"]["path"], cause["location"]["line"]) == ("/home/ada/proj/pkg/data.py", 2)
    assert cause["evidence"][0] == {"source": "stdin", "line": 4, "text": "ZeroDivisionError: division by zero"}
    assert report["collateral"] == []


def test_a_healthy_log_exits_zero(firstfault):
    done = firstfault("diagnose", stdin="step 1 | loss 2.0\nstep 2 | loss 1.5\n")
    assert (done.returncode, done.stdout.split("  ")[0]) == (0, "No failure in these logs")


def test_a_program_or_a_saved_report_is_not_called_a_healthy_log(firstfault, sample_project):
    saved = firstfault("diagnose", "failed_run.log", "--format", "json", cwd=sample_project).stdout
    (sample_project / "report.json").write_text(saved)
    (sample_project / "metrics.json").write_text('{"step": 1, "loss": 2.0}\n{"step": 2, "loss": 1.5}\n')
    for name, status, reason in [
        ("train.py", 2, "a program"),
        ("report.json", 2, "a saved report"),
        ("metrics.json", 0, ""),
    ]:
        done = firstfault("diagnose", name, cwd=sample_project)
        assert (done.returncode, reason in done.stderr) == (status, True)


def test_the_help_cuts_no_summary_short(firstfault):
    done = firstfault("-h", env={"COLUMNS": "80"})
    assert done.returncode == 0
    assert not [line for line in done.stdout.partition("Commands:")[2].splitlines() if line.endswith("...")]


def test_a_numeric_failure_leads_to_a_fix_that_cures_the_run(firstfault, sample_project):
    done = firstfault("diagnose", "failed_run.log", "--source", ".", "--format", "json", cwd=sample_project)
    suspect = json.loads(done.stdout)["suspects"][0]
    assert (suspect["finding"]["path"], suspect["finding"]["rule"]) == ("model.py", "attention-overflow")
    assert not suspect["proven"]
    assert "scaled_dot_product_attention" in suspect["diff"]

    text = firstfault("diagnose", "failed_run.log", "--source", ".", cwd=sample_project).stdout
    [command] = [line.split() for line in text.splitlines() if line.strip().startswith("firstfault lint")]
    assert firstfault(*command[1:], cwd=sample_project).returncode == 0
    rerun = subprocess.run([sys.executable, "train.py"], cwd=sample_project, capture_output=True, text=True, check=True)
    losses = [float(line.split()[-1]) for line in rerun.stdout.splitlines()]
    assert len(losses) == 20
    assert losses[-1] < losses[0]


def test_a_bf16_run_gets_no_fp16_suspect(firstfault, sample_project):
    log = "torchrun --nproc_per_node 1 train.py --bf16\n" + (sample_project / "failed_run.log").read_text()
    done = firstfault("diagnose", "--source", ".", "--format", "json", cwd=sample_project, stdin=log)
    assert json.loads(done.stdout)["suspects"] == []


@pytest.mark.parametrize(
    ("files", "text", "expected"),
    [
        (["src/pkg/data.py", "other/data.py"], "x = 1", "src/pkg/data.py"),
        (["data.py"], "def mean(): ...", "data.py"),
        (["data.py"], "x = 1", None),
        (["one/data.py", "two/data.py"], "x = 1", None),
        (["metadata.py"], "def mean(): ...", None),
    ],
)
def test_frames_from_another_machine_are_matched_by_suffix(firstfault, tmp_path, files, text, expected):
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    done = firstfault("diagnose", "--source", ".", "--format", "json", cwd=tmp_path, stdin=ZERO_DIVISION)
    assert json.loads(done.stdout)["cause"]["location"]["local_path"] == expected


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["missing.log"], "missing.log"),
        (["empty.log"], "empty"),
        (["weights.bin"], "binary"),
        (["nothing"], "nothing"),
        (["/proc/self/mem"], "/proc/self/mem"),  # unreadable even for root
        (["-"], "empty"),
        (["-", "empty.log"], "standard input"),
        (["--sample", "no-such-failure"], "no-such-failure"),
        (["empty.log", "--source", "elsewhere"], "elsewhere"),
        (["empty.log", "--format", "xml"], "xml"),
    ],
)
def test_unusable_input_gets_one_line(firstfault, tmp_path, arguments, reason):
    (tmp_path / "empty.log").touch()
    (tmp_path / "weights.bin").write_bytes(bytes(range(256)) * 64)
    (tmp_path / "nothing").mkdir()
    done = firstfault("diagnose", *arguments, cwd=tmp_path)
    [line] = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (2, "")
    assert reason in line


@pytest.mark.parametrize("output_format", ["text", "json", "markdown", "html"])
def test_escape_codes_reach_no_output_even_in_an_ascii_locale(firstfault, tmp_path, output_format):
    (tmp_path / "é\x1b[2J.log").write_text(ZERO_DIVISION.replace("by zero", "by zero \x1b]0;x\x07\x9b2J → é"))
    env = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    done = firstfault("diagnose", ".", "--format", output_format, cwd=tmp_path, env=env)
    assert (done.returncode, done.stderr) == (1, "")
    assert "division by zero" in done.stdout
    assert not set(done.stdout) & set("\x1b\x07\x9b")


@pytest.mark.parametrize("words", ["diagnose --sample nan-loss", "--help"])
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_closed_pipe_ends_quietly(words, unbuffered, monkeypatch):
    monkeypatch.setenv("PYTHONUNBUFFERED", unbuffered)
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "firstfault", *words.split()]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (done.stderr, done.returncode) == (b"", 141)


def test_on_windows_patterns_are_expanded_for_us_and_not_for_a_job(tmp_path):
    (tmp_path / "job.log").write_text(ZERO_DIVISION)
    as_on_windows = (
        "import os, types, click.core, firstfault.__main__ as ours; "
        "click.core.os = types.SimpleNamespace(**{**vars(os), 'name': 'nt'}); ours.main()"
    )

    def output(*words):
        command = [sys.executable, "-c", as_on_windows, *words]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False).stdout

    assert "division by zero" in output("diagnose", "*.log")
    assert output("run", "--", sys.executable, "-c", "import sys; print(*sys.argv[1:])", "*.log", "~") == "*.log ~\n"


@pytest.mark.parametrize(
    ("script", "status", "words"),
    [
        ('"$@" --sample nan-loss >&-', 1, ""),
        ('"$@" - <&-', 2, "empty"),
        ('PYTHONUNBUFFERED= "$@" --sample nan-loss >/dev/full', 2, "cannot write the output: No space left"),
        ('mkdir gone; cd gone; rmdir ../gone; "$@" --sample nan-loss', 2, "the current folder no longer exists"),
    ],
)
def test_broken_surroundings_give_one_line_at_most(script, status, words, tmp_path):
    command = ["sh", "-c", script, "sh", sys.executable, "-m", "firstfault", "diagnose"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, len(done.stderr.splitlines())) == (status, int(bool(words)))
    assert words in done.stderr


def test_a_source_folder_elsewhere_owes_nothing_to_the_working_directory(firstfault, sample_project, tmp_path_factory):
    here = tmp_path_factory.mktemp("here")
    (here / "pyproject.toml").write_text('[tool.firstfault]\nignore = ["attention-overflow"]\n')
    (sample_project / "pyproject.toml").unlink()
    done = firstfault("diagnose", str(sample_project / "failed_run.log"), "--source", str(sample_project), cwd=here)
    assert "model.py:18 attention-overflow" in done.stdout


def test_file_names_keep_their_accents_in_an_ascii_locale(firstfault, sample_project, tmp_path_factory):
    folder = tmp_path_factory.mktemp("accents")
    shutil.copytree(sample_project, folder / "é d")
    env = {"LC_ALL": "C"}
    done = firstfault("diagnose", "é d/failed_run.log", "--source", "é d", cwd=folder, env=env)
    assert "firstfault lint 'é d/model.py'" in done.stdout
    done = firstfault("diagnose", "é d", "--source", "é d", "--format", "json", cwd=folder, env=env)
    report = json.loads(done.stdout)
    assert report["cause"]["evidence"][0]["source"] == "é d/failed_run.log"
    assert report["suspects"][0]["finding"]["path"] == "é d/model.py"
    env |= {"PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}  # Python is told that the terminal is ASCII
    assert "\\xe9 d/failed_run.log:10" in firstfault("diagnose", "é d", "--source", "é d", cwd=folder, env=env).stdout


def test_ctrl_c_ends_quietly():
    command = [sys.executable, "-m", "firstfault", "diagnose", "-"]
    process = subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits "ignore"
    )
    process.stdin.write(b"step 1 | loss 2.0\n" * 100_000)  # more than a pipe holds, so it is being read
    process.stdin.flush()
    process.send_signal(signal.SIGINT)
    assert (process.communicate()[1].strip(), process.returncode) == (b"", 130)


def test_a_projects_own_entry_is_used_and_a_bad_one_refused(firstfault, tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.firstfault]\ncatalogue = ["failures"]\n')
    (tmp_path / "failures").mkdir()
    entry = tmp_path / "failures" / "lease-expired.toml"
    text = (
        'id = "lease-expired"\ncategory = "storage"\ntitle = "The lease expired"\nmechanism = "It lasts a day."\n'
        'sample = "RuntimeError: shard lease expired"\n[[match]]\ntext = "shard lease expired"\n'
    )
    entry.write_text(text)
    assert firstfault("diagnose", "--sample", "lease-expired", cwd=tmp_path).stdout.startswith("The lease expired")
    assert "It lasts a day." in firstfault("explain", "lease-expired", cwd=tmp_path).stdout
    entry.write_text(text.replace("storage", "weather"))
    done = firstfault("diagnose", cwd=tmp_path, stdin=ZERO_DIVISION)
    assert done.returncode == 2
    assert "lease-expired.toml" in done.stderr
    assert "category" in done.stderr


def test_explain_shows_searches_and_lists(firstfault):
    assert "Good" in firstfault("explain", "attention-overflow").stdout
    assert "cuda-out-of-memory" in firstfault("explain", "out", "of", "memory").stdout
    assert len(firstfault("explain").stdout.splitlines()) > 150
    assert firstfault("explain", "xyzzy").returncode == 1


@pytest.mark.parametrize(("given", "meant"), [("md", "markdown"), ("jsno", "json")])
def test_a_wrong_format_gets_the_one_that_was_meant(firstfault, given, meant):
    said = firstfault("diagnose", "--format", given).stderr
    assert f"'--format': '{given}' is not one of" in said
    assert f"Did you mean '{meant}'?" in said
