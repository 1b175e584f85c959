"""Work that the interpreter does not repeat, and look-alikes that it must."""

import pytest

from firstfault_engine.analysis.flow import calls
from lint.project import MODEL, linter_of, verdict, write

HELPERS = """
    import os, torch
    OPTIONS = {"half": False}
    LEVEL = 0
    models = []

    def fetch(name):
        print(os.path.join("weights", name))

    def wants_half():
        return OPTIONS["half"]

    def level():
        return LEVEL

    def set_level(new):
        global LEVEL
        LEVEL = new

    def halve_all():
        for model in models:
            model.half()

    def run_all():
        for model in models:
            model(torch.ones(2, 4, 8))
"""


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("[h.wants_half() for _ in 'abc']\nh.OPTIONS['half'] = True\nif h.wants_half(): net.half()", "warning"),
        ("[h.wants_half() for _ in 'abc']\nif h.wants_half(): net.half()", "nothing"),
        ("[h.level() for _ in 'abc']\nh.set_level(2)\nif h.level(): net.half()", "warning"),
        ("[h.halve_all() for _ in 'abc']\nh.models.append(net)\nh.halve_all()", "warning"),
        ("h.models.append(net)\n[h.run_all() for _ in 'abc']\nwith torch.autocast('cuda'): h.run_all()", "warning"),
    ],
)
def test_a_helper_is_followed_again_once_what_it_reads_has_changed(tmp_path, script, expected):
    source = f"import helpers as h\nnet = Attention()\n{script}\nnet(x)\n"
    assert verdict(tmp_path, source, {"helpers.py": HELPERS}) == expected


def test_a_helper_without_effects_is_followed_only_twice(tmp_path, monkeypatch):
    followed, run_body = [], calls._run_body

    def counting(state, function, arguments):
        followed.extend([] if state.audit else [function.node.name])
        return run_body(state, function, arguments)

    monkeypatch.setattr(calls, "_run_body", counting)
    script = "import helpers\n" + "helpers.fetch('a.pt')\n" * 5 + "Attention().half()(x)\n"
    assert verdict(tmp_path, script, {"helpers.py": HELPERS}) == "warning"
    assert followed.count("fetch") == 2


def test_a_loop_over_a_list_of_unknown_length_meets_each_kind_of_item(tmp_path):
    script = """
        import sys
        nets = [Attention()] if sys.argv[1] else [nn.Identity(), nn.Identity()]
        for given in [x, x, x.half()] if sys.argv[2] else [x]:
            for net in nets:
                net.to(given.dtype)(given)
    """
    assert verdict(tmp_path, script) == "warning"


@pytest.mark.parametrize(("imported", "severity"), [("vendor.model", "warning"), ("own", "hint")])
def test_a_project_is_followed_for_an_outside_package_only_if_it_names_that(tmp_path, imported, severity):
    write(tmp_path / "elsewhere", {"vendor/__init__.py": "", "vendor/model.py": MODEL})
    script = f"import torch\nfrom {imported} import Attention\nAttention().half()(torch.ones(2, 4, 8))\n"
    linter = linter_of(tmp_path / "project", {"train.py": script, "own.py": MODEL})
    assert [found.severity for found in linter.lint_paths([tmp_path / "elsewhere"]).findings] == [severity]
    assert linter.is_reached(tmp_path / "project" / "train.py") == (severity == "warning")
    assert len(linter.lint_paths([tmp_path / "project"]).findings) == 1
