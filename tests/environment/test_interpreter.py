"""What the report says of the interpreter that it is given, and of one without pip."""

import sys

from environment.helpers import Sandbox

FILES = {"train.py": "import lib\nlib.go()\n"}


def test_an_interpreter_that_the_log_contradicts_gets_a_note(tmp_path):
    box = Sandbox(tmp_path)
    box.install("lib", "1.0", {"lib.py": "def go():\n    1 / 0\n"})
    assert any(sys.executable in note for note in box.diagnose(FILES, python=sys.executable).notes)
    assert box.diagnose(python=box.python).notes == []


def test_an_environment_without_pip_gets_a_command_that_works(tmp_path, monkeypatch):
    monkeypatch.delenv("VIRTUAL_ENV", raising=False)  # an active one would be taken for the job's
    box = Sandbox(tmp_path)
    (box.packages / "pip").unlink()
    box.install("lib", "1.0", {"lib.py": "def go():\n    import yaml\n"})
    box.publish("pyyaml", "1.0", {"yaml.py": ""})
    [command] = [part for part in box.diagnose(FILES).cause.fix[0].split("`") if part.startswith("pip --python")]
    done = box.shell(f"{sys.executable} -m {command}")
    assert done.returncode == 0, (command, done.stderr)
    assert box.run().returncode == 0


def test_a_keyword_with_no_successor_is_to_be_removed(tmp_path):
    box = Sandbox(tmp_path)
    box.install("lib", "1.0", {"lib.py": "def go(size=1): ...\n"})
    [use] = box.diagnose({"train.py": "import lib\nlib.go(overwrite=True)\n"}, python=box.python).cause.outdated
    assert use.note.endswith("remove it")
