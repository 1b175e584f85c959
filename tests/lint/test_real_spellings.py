"""Small projects that spell a bug, or switch on 16 bits, in the ways of well-known repositories.

In `spellings/`, `=== name [base...]` starts a project with the files of its bases, and `--- path` starts a file. One of
the lines that end in `# here` gets a warning, and one that ends in `# hint` a hint. No other line gets a warning,
unless it ends in `# allowed`.
"""

import re
from pathlib import Path

import pytest

from firstfault_engine.analysis.text_edits import apply_edits
from lint.project import lint, run

IMPORTS = "import math, torch\nimport torch.nn as nn\nimport torch.nn.functional as F\n"


def read_projects():
    projects = {}
    for source in ("shared", "set_ups", "arithmetic", "look_alikes", "unreached"):
        text = (Path(__file__).parent / "spellings" / f"{source}.txt").read_text(encoding="utf-8")
        for project in re.split(r"(?m)^=== ", text)[1:]:
            head, *files = re.split(r"(?m)^--- ", project)
            name, *bases = head.split()
            assert name not in projects
            projects[name] = {path: code for base in bases for path, code in projects[base].items()}
            for path, _, code in (file.partition("\n") for file in files):
                projects[name][path] = IMPORTS + code if path.endswith(".py") and code.strip() else code
    return {name: files for name, files in projects.items() if not name.startswith("_")}


PROJECTS = read_projects()


@pytest.mark.parametrize("name", PROJECTS)
def test_the_marked_line_is_flagged_and_no_other(tmp_path, name):
    files = PROJECTS[name]
    marks = {"warning": set(), "hint": set()}
    for finding in lint(tmp_path, files):
        line = Path(finding.path).read_text(encoding="utf-8").splitlines()[finding.line - 1]
        marks[finding.severity].add(line.partition("  # ")[2] or line)
    text = "".join(files.values())
    assert marks["warning"] - {"allowed"} == ({"here"} if "# here" in text else set())
    assert ("hint" in marks["hint"]) == ("# hint" in text)


def test_a_fix_takes_the_dtype_of_an_item_and_not_of_its_dict(tmp_path):
    source = (
        "import torch\n"
        "def area(size):\n"
        "    return size['height'] * size['width']\n"
        "result = area({'height': torch.tensor([512.0]).half(), 'width': torch.tensor([512.0]).half()})\n"
    )
    (finding,) = lint(tmp_path, {"train.py": source}, "area-overflow")
    assert run(source)["result"].isinf()
    assert run(apply_edits(source, finding.fixes[0].edits))["result"] == 512 * 512
