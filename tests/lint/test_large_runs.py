"""What a large project is spared, and what it must still be told."""

import pytest

from firstfault.render.findings import summary_rows
from firstfault_engine.analysis import linter
from firstfault_engine.analysis.flow import index
from lint.project import IMPORTS, MODEL, lint, linter_of, verdict

ATTEND = "def attend(q, k, v):\n    return (q @ k.transpose(-2, -1)).softmax(dim=-1) @ v\n"
LIBRARY = {
    "lib/__init__.py": "",
    "lib/unknown.py": MODEL,
    "lib/halved.py": MODEL,
    "lib/casts.py": "def shrink(x):\n    return x.half() * 2\n",
    "lib/shrunk.py": "from .casts import shrink\n"
    + ATTEND.replace("    ret", "    q, k = shrink(q), shrink(k)\n    ret"),
    "lib/formula.py": "import torch\ndef loss(x):\n    return torch.log(torch.sigmoid(x))\n",
    "train.py": "from lib.halved import Attention\nAttention().half()\n",
}


def found_in(result, severity):
    return sorted(each.path.rpartition("/")[2] for each in result.findings if each.severity == severity)


@pytest.mark.parametrize(
    ("limit", "lists_hints", "hints"), [(3, False, []), (3, True, ["unknown.py"]), (7, False, ["unknown.py"])]
)
def test_a_large_run_that_lists_no_hints_keeps_its_warnings_and_says_what_it_left(
    tmp_path, monkeypatch, limit, lists_hints, hints
):
    monkeypatch.setattr(linter, "MAX_FILES_TO_COUNT_HINTS", limit)
    result = linter_of(tmp_path, LIBRARY).lint_paths([tmp_path], lists_hints=lists_hints)
    assert found_in(result, "warning") == ["formula.py", "halved.py", "shrunk.py"]
    assert found_in(result, "hint") == hints
    last = list(summary_rows(result, lists_hints))[-1][0][0]
    assert ("1 hint," if hints else "not looked for") in last


@pytest.mark.parametrize(("steps", "severity"), [(10_000, "warning"), (5, "hint")])
def test_further_tests_of_a_costly_file_are_no_starting_points(tmp_path, monkeypatch, steps, severity):
    monkeypatch.setattr(index, "MAX_STEPS_OF_A_TEST_FILE", steps)
    tests = "def test_one():\n    nn.Linear(8, 8).half()(x.half())\ndef test_two():\n    Attention().half()(x.half())\n"
    findings = lint(tmp_path, {"model.py": MODEL, "tests/test_model.py": IMPORTS + tests}, "attention-overflow")
    assert [finding.severity for finding in findings] == [severity]


@pytest.mark.parametrize(
    ("source", "imports", "cast"),
    [
        ("KIND = torch.float16", "from .casts import KIND", "q.to(KIND)"),
        ("dtype = torch.float16", "from . import casts", "q.to(casts.dtype)"),
        ("dtype = torch.float16", "import lib.casts", "q.to(lib.casts.dtype)"),
        ("KIND = torch.float16", "from .casts import *", "q.to(KIND)"),
        ("class Config:\n    dtype = torch.float16", "from .casts import Config", "q.to(Config.dtype)"),
        ("def kind():\n    return torch.float16", "from .casts import kind as chosen", "q.to(chosen())"),
        ("class Tool:\n    def cut(self, x):\n        return x.half()", "from .casts import Tool", "Tool().cut(q)"),
    ],
)
def test_a_large_run_warns_of_imported_16_bits(tmp_path, monkeypatch, source, imports, cast):
    monkeypatch.setattr(linter, "MAX_FILES_TO_COUNT_HINTS", 0)
    user = f"{imports}\n" + ATTEND.replace("    ret", f"    q = k = {cast}\n    ret")
    files = {"lib/__init__.py": "", "lib/casts.py": f"import torch\n{source}\n", "lib/user.py": user}
    assert found_in(linter_of(tmp_path, files).lint_paths([tmp_path], lists_hints=False), "warning") == ["user.py"]


def test_a_test_runs_again_after_an_edit_however_costly_the_later_ones_were(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "MAX_STEPS_OF_A_TEST_FILE", 300)
    tests = "import torch\ndef test_one():\n    from model import Attention\n    Attention().half()\n"
    tests += "def test_two():\n    x = torch.ones(2).half()\n" + "    x = x + 1\n" * 400
    project = linter_of(tmp_path, {"model.py": MODEL, "tests/test_model.py": tests})
    assert found_in(project.lint_paths([tmp_path]), "warning") == ["model.py"]
    project.set_text(tmp_path / "model.py", f"{MODEL}\n")
    assert found_in(project.lint_file(tmp_path / "model.py"), "warning") == ["model.py"]


def test_the_rounds_of_a_loop_differ_if_it_reads_its_underscore(tmp_path):
    assert verdict(tmp_path, "for _ in (nn.ReLU(), Attention()):\n    _.half()(x.half())\n") == "warning"


@pytest.mark.parametrize(
    ("files", "is_followed"),
    [
        ({"train.py": "from vendor_lib.model import Attention\nAttention().half()\n"}, True),
        ({"nets.py": "from vendor_lib.model import *\n", "train.py": "import nets\nnets.Attention().half()\n"}, True),
        ({"train.py": "import importlib\nimportlib.import_module('vendor_lib.model').Attention().half()\n"}, True),
        ({"train.py": "import torch\ntorch.nn.Linear(2, 2).half()  # as in vendor_lib\n"}, False),
    ],
)
def test_for_an_installed_package_only_the_files_that_import_it_are_followed(tmp_path, files, is_followed):
    package = "env/lib/site-packages/vendor_lib"
    checker = linter_of(tmp_path, {f"{package}/__init__.py": "", f"{package}/model.py": MODEL, **files})
    [finding] = checker.lint_paths([tmp_path / package]).findings
    assert finding.severity == ("warning" if is_followed else "hint")
    assert checker.is_reached(tmp_path / "train.py") == is_followed


@pytest.mark.parametrize(
    ("named", "followed"),
    [
        ("model.py", ["examples/a/run.py", "examples/b/run.py", "tests/test_model.py", "train.py"]),
        ("examples/a/run.py", ["examples/a/run.py", "train.py"]),
    ],
)
def test_tests_and_other_examples_are_followed_only_if_they_import_what_is_named(tmp_path, named, followed):
    users = dict.fromkeys(["examples/a/run.py", "examples/b/run.py", "tests/test_model.py", "train.py"], IMPORTS)
    files = {
        name: f"{text}x.half()\n"
        for name, text in (users | {"tests/test_other.py": "import torch\nx = torch.ones(1)\n"}).items()
    }
    checker = linter_of(tmp_path, {"model.py": MODEL, **files})
    checker.lint_paths([tmp_path / named])
    assert [name for name in files if checker.is_reached(tmp_path / name)] == followed
