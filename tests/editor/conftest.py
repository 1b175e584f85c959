import os
import shutil

import pytest

from editor.code_server import SCREENSHOTS, build_vsix, find_chromium, find_code_server, running_code_server

MISSING = "needs code-server, Chromium and npm: install Node, then run scripts/install-editor-test-tools.sh"


@pytest.fixture(scope="session")
def vsix():
    require(shutil.which("npm"))
    return build_vsix()


@pytest.fixture(scope="module")
def code_server(request, tmp_path_factory):
    """For one module only: while Playwright is up, its event loop would get in the way of other tests."""
    require(find_code_server() and find_chromium())
    with running_code_server(tmp_path_factory.mktemp("vscode"), request.getfixturevalue("vsix")) as server:
        yield server


@pytest.fixture
def window(shared_window):
    """The module's one window, tidied after each test."""
    before = set(shared_window.folder.iterdir())
    yield shared_window
    shared_window.page.keyboard.press("Escape")
    shared_window.tidy()
    for file in set(shared_window.folder.iterdir()) - before:
        if file.is_file():
            file.unlink()


def require(found):
    if not found:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(MISSING)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Leaves a picture of a failed test's window in build/screenshots."""
    try:
        return (yield)
    except Exception:
        if window := item.funcargs.get("window"):
            window.page.screenshot(path=SCREENSHOTS / f"{item.name}.png")
        raise
