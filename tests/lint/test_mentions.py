"""The search of a project's texts, as its files change."""

from firstfault_engine.analysis.flow.core.cooperative import in_turns
from firstfault_engine.analysis.workspace import Workspace
from lint.project import write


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
