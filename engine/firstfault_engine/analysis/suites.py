"""Tells a file of a test suite from a user's script that is only named like one."""

import re
from itertools import chain
from pathlib import Path

from firstfault_engine.analysis.layout import is_test
from firstfault_engine.analysis.workspace import Workspace

_TEST_CASES = re.compile(r"pytest|unittest|TestCase|(?m:^class Test)")
_TEST_FUNCTION = re.compile(r"(?m)^def (test\w*)")


def is_in_suite(workspace: Workspace, path: Path, files_read: set[Path]) -> bool:
    """Whether a file is named as a test and has test cases, or is in a folder of tests while the project has some."""
    project, mentions = workspace.project, workspace.mentions
    if not is_test(path, project):
        return False
    others = mentions.files_with("test") if is_test(path.with_name("helper.py"), project) else []
    tests = (each for each in chain([path], others) if is_test(each, project))
    found = next((each for each in tests if _has_test_cases(mentions.text(each))), None)
    files_read.add(found or path)
    return found is not None


def _has_test_cases(text: str) -> bool:
    """Whether a runner finds tests in it. A function that the file calls itself is none."""
    return bool(_TEST_CASES.search(text)) or any(text.count(f"{name}(") == 1 for name in _TEST_FUNCTION.findall(text))
