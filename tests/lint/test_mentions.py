"""The search of a project's texts, as its files change."""

import functools
import sys
import traceback

from firstfault_engine.analysis import mentions
from firstfault_engine.analysis.flow.core.cooperative import in_turns
from firstfault_engine.analysis.workspace import Workspace
from lint.project import MODEL, linter_of, write


def workspace_of(folder, files):
    write(folder, files)
    workspace = Workspace(folder, [])
    for name in files:
        workspace.add(folder / name)
    return workspace


def test_a_search_follows_files_that_are_edited_added_and_removed(tmp_path):
    workspace = workspace_of(tmp_path, {"a.py": "Net()", "b.py": "pass", "c.py": "Net()"})

    def holders():
        return [path.name for path in workspace.mentions.files_with("Net")]

    assert holders() == ["a.py", "c.py"]
    workspace.set_texts(tmp_path / "a.py", {None: "pass"})
    workspace.set_texts(tmp_path / "b.py", {None: "Net()"})
    assert holders() == ["b.py", "c.py"]
    write(tmp_path, {"d.py": "Net()"})
    workspace.add(tmp_path / "d.py")
    workspace.remove(tmp_path / "c.py")
    workspace.forget(tmp_path / "a.py")
    assert holders() == ["a.py", "b.py", "d.py"]


def test_a_long_search_pauses_and_sees_what_changes_meanwhile(tmp_path):
    workspace = workspace_of(tmp_path, {f"m{number}.py": "Net()" for number in range(120)})
    found = []
    turns = in_turns(lambda _: found.extend(workspace.mentions.files_with("Net")))
    next(turns)
    for number in range(1, 120):
        workspace.set_texts(tmp_path / f"m{number}.py", {None: "pass"})
    assert list(turns)
    assert found == [tmp_path / "m0.py"]
    assert not list(in_turns(lambda _: workspace.mentions.files_with("Net")))


def test_a_search_that_is_dropped_while_it_pauses_starts_again(tmp_path, monkeypatch):
    monkeypatch.setattr(mentions, "_MAX_KEPT_SEARCHES", 0)
    workspace = workspace_of(tmp_path, {f"m{number}.py": "Net()" for number in range(60)})
    found = []
    turns = in_turns(lambda _: found.extend(workspace.mentions.files_with("Net")))
    next(turns)
    for number in range(1, 60):
        workspace.set_texts(tmp_path / f"m{number}.py", {None: "pass"})
    list(turns)
    assert found == [tmp_path / "m0.py"]


def test_no_check_pauses_inside_a_cached_property_whose_lock_the_next_keystroke_would_wait_for(tmp_path):
    step = "import torch\ndef step(model, x):\n    with torch.autocast('cuda'):\n        model(x).backward()\n"
    models = {f"lib/m{number}.py": MODEL + "def total(x):\n    return x.sum() + 1\n" for number in range(60)}
    linter = linter_of(tmp_path, {"lib/__init__.py": "", "lib/run.py": step, **models})
    list(linter.index_steps())
    paused_in = set()
    for _ in linter.saved_file_steps(tmp_path / "lib/m1.py"):
        paused_in |= {frame.f_code for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top)}
    assert mentions.Mentions.files_with.__code__ in paused_in
    assert functools.cached_property.__get__.__code__ not in paused_in
