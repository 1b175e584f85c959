"""Work that the interpreter does not repeat, and look-alikes that it must."""

import pytest

from firstfault_engine.analysis.flow import calls, interpreter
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


PADDING = "".join(f"    v{number} = len([{number}, {number}])\n" for number in range(40))
COSTLY = f"""\
import torch
from model import Attention

def evaluate(net, options=None, half=False):
{PADDING}
    if half or (options and options.use_amp):
        with torch.autocast("cuda"):
            return net(torch.ones(2, 4, 8))
    return net(torch.ones(2, 4, 8))

def build(like):
{PADDING}
    return Attention()

def run_then_halve(net):
{PADDING}
    net(torch.ones(2, 4, 8))
    net.half()
"""
HOLDERS = f"""
class Outer(torch.nn.Module):
    def __init__(self, inner=None):
        self.inner = inner or torch.nn.Identity()
    def forward(self, x):
        return self.inner(x)

def stepper(net):
    def step(x):
{PADDING.replace("    v", "        v")}
        with torch.autocast("cuda"):
            return net(x)
    return step
"""
LONG_RUN = "from argparse import Namespace\nimport costly as c\nnet = Attention()\n"


@pytest.fixture
def followed(monkeypatch):
    """The names of the functions that train.py leads to, on runs that count as long from their start."""
    names, run_body = [], calls._run_body

    def counting(state, function, arguments):
        is_counted = state.entry_path.name == "train.py" and not (state.audit or state.is_local)
        names.extend([function.node.name] if is_counted else [])
        return run_body(state, function, arguments)

    monkeypatch.setattr(calls, "_run_body", counting)
    monkeypatch.setattr(interpreter, "_STEP_BUDGET_OF_SCRIPTS", 50)
    return names


def test_a_costly_call_with_the_same_set_up_is_followed_once(tmp_path, followed):
    script = LONG_RUN + "for rate in (0.1, 0.2, 0.3):\n    c.evaluate(net, Namespace(rate=rate, use_amp=False))\n"
    assert verdict(tmp_path, script, {"costly.py": COSTLY}) == "nothing"
    assert followed.count("evaluate") == 1


@pytest.mark.usefixtures("followed")
@pytest.mark.parametrize(
    "script",
    [
        "c.evaluate(net)\nc.evaluate(net, half=True)",
        "c.evaluate(net, None, False)\nc.evaluate(net, None, True)",
        "flags = Namespace(use_amp=False)\nc.evaluate(net, flags)\nflags.use_amp = True\nc.evaluate(net, flags)",
        "c.evaluate(nn.Identity(), half=True)\nc.evaluate(net, half=True)",
        "c.evaluate(net)\nwith torch.autocast('cuda'): c.evaluate(net)",
        "c.evaluate(net)\nnet.half()\nc.evaluate(net)\nnet.float()",
        "c.run_then_halve(net)\nc.run_then_halve(net)\nnet.float()",
    ],
)
def test_a_costly_call_is_followed_again_with_another_set_up(tmp_path, script):
    assert verdict(tmp_path, f"{LONG_RUN}{script}\n", {"costly.py": COSTLY}) == "warning"


@pytest.mark.usefixtures("followed")
def test_a_costly_factory_makes_a_new_model_each_time(tmp_path):
    script = LONG_RUN + "student, teacher = c.build(net), c.build(net)\nteacher.half()\nstudent.float()\nteacher(x)\n"
    assert verdict(tmp_path, script, {"costly.py": COSTLY}) == "warning"


SCRIPT_WITH_WRAPPER = """
from engine import fit

def make(name="plain"):
    return Attention() if name == "attention" else nn.Linear(8, 8)

def make_other():
    return Attention()

def main(net):
    fit(net)

def wrapper():
    {}

make_other()
main(make())
"""
ENGINE = "import torch\ndef fit(net):\n    with torch.autocast('cuda'):\n        net(torch.ones(2, 4, 8))\n"


@pytest.mark.parametrize(
    ("body", "is_followed"),
    [("make_other(); main(make())", False), ("main(make('attention'))", True), ("main(make_other())", True)],
)
def test_a_wrapper_is_followed_only_if_it_may_run_another_model(tmp_path, followed, monkeypatch, body, is_followed):
    monkeypatch.setattr(interpreter, "_STEP_BUDGET_OF_SCRIPTS", 10_000)
    found = verdict(tmp_path, SCRIPT_WITH_WRAPPER.format(body), {"engine.py": ENGINE})
    assert ("wrapper" in followed, found == "warning") == (is_followed, is_followed)


def test_a_lazy_package_shows_its_names_to_type_checkers(tmp_path, followed):
    package = """
        import sys
        from typing import TYPE_CHECKING
        def lazily(name): return name
        if TYPE_CHECKING:
            from model import Attention as Lazy
        else:
            Lazy = None
            sys.modules[__name__] = lazily(__name__)
    """
    assert verdict(tmp_path, "from zoo import Lazy\nLazy().half()(x)\n", {"zoo/__init__.py": package}) == "warning"
    assert "lazily" not in followed


@pytest.mark.usefixtures("followed")
@pytest.mark.parametrize(
    "script",
    [
        "outer = c.Outer()\nc.evaluate(outer, half=True)\nouter.inner = net\nc.evaluate(outer, half=True)",
        "plain, attending = c.stepper(nn.Identity()), c.stepper(net)\nplain(x)\nattending(x)",
        "c.evaluate(c.stepper(nn.Identity()), x, True)\nc.evaluate(c.stepper(net), x, True)",
        "c.evaluate(c.Outer().forward, x, True)\nc.evaluate(c.Outer(net).forward, x, True)",
    ],
)
def test_a_costly_call_is_followed_again_for_another_model_within_its_arguments(tmp_path, script):
    assert verdict(tmp_path, f"{LONG_RUN}{script}\n", {"costly.py": COSTLY + HOLDERS}) == "warning"
