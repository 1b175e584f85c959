"""Small training loops, each with one mistake or with none. In loops/, `# <- CHECK` marks the line to change."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).with_name("loops")
PRELUDE = (FOLDER / "prelude.txt").read_text()
MARK = re.compile(r"  # <- (\S+)")
PATCHABLE = {"can clear after step", "fits container"}
CASES = {
    name: PRELUDE + code
    for path in sorted(FOLDER.glob("*.txt"))
    for name, code in re.findall(r"^=== (.*)\n((?:(?!=== ).*\n)*)", path.read_text(), re.MULTILINE)
}


@pytest.fixture(scope="module")
def results(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("loops")
    names = [item.callspec.params["name"] for item in request.session.items if item.path == Path(__file__)]
    paths = [folder / f"case{at}.py" for at in range(len(names))]
    for name, path in zip(names, paths, strict=True):
        path.write_text(MARK.sub("", CASES[name]))
    command = [sys.executable, Path(__file__).with_name("loop_runner.py"), *paths]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr
    return dict(zip(names, json.loads((folder / "results.json").read_text()), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_a_loop_gets_its_one_finding_at_the_line_to_change(name, results):
    lines = enumerate(CASES[name].splitlines(), 1)
    expected = [(found[1], number) for number, line in lines if (found := MARK.search(line))]
    result = results[name]
    assert bool(expected) != name.startswith("quiet: ")
    assert not result["errors"], "\n".join(result["errors"])
    assert [(each["check"], each["line"]) for each in result["findings"]] == expected, result["findings"]
    assert result["is_same"]
    for each in result["findings"]:
        if name.endswith(("a patch", "no patch")):
            assert bool(PATCHABLE & set(each["fields"])) == name.endswith("a patch")
        assert each["level"] == "warning" or not name.startswith("doubtful: ")
