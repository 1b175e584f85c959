"""Real VS Code on loopback, with the built .vsix installed, and a browser to show it."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

from playwright.sync_api import Error, sync_playwright

from editor.window import Window

PROJECT = Path(__file__).resolve().parents[2]
SCREENSHOTS = PROJECT / "build" / "screenshots"  # of the tests that fail
SETTINGS = {
    "chat.disableAIFeatures": True,
    "extensions.autoCheckUpdates": False,
    "extensions.autoUpdate": False,
    "extensions.ignoreRecommendations": True,
    "files.autoSave": "off",
    "files.hotExit": "off",
    "git.enabled": False,
    "remote.autoForwardPorts": False,
    "security.workspace.trust.enabled": False,
    "security.workspace.trust.startupPrompt": "never",
    "telemetry.telemetryLevel": "off",
    "terminal.integrated.defaultProfile.linux": "bash",
    "terminal.integrated.enablePersistentSessions": False,
    "terminal.integrated.gpuAcceleration": "off",  # gives the terminal's rows as text
    "terminal.integrated.initialHint": False,
    "terminal.integrated.localEchoEnabled": "off",
    "terminal.integrated.stickyScroll.enabled": False,
    "terminal.integrated.suggest.enabled": False,
    "update.mode": "none",
    "workbench.editor.useModal": "off",
    "workbench.reduceMotion": "on",
    "workbench.secondarySideBar.defaultVisibility": "hidden",
    "workbench.startupEditor": "none",
}
BROWSER_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def find_code_server():
    """FIRSTFAULT_CODE_SERVER names the folder of another release's `code-server` and `node`."""
    folder = os.environ.get("FIRSTFAULT_CODE_SERVER") or PROJECT / ".tools" / "code-server" / "bin"
    return shutil.which("code-server", path=folder)


def find_chromium():
    return next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)


def build_vsix():
    """FIRSTFAULT_VSIX names one that is already built."""
    if built := os.environ.get("FIRSTFAULT_VSIX"):
        return Path(built).resolve()
    subprocess.run(["npm", "run", "--silent", "package"], cwd=PROJECT, check=True)
    return max((PROJECT / "dist").glob("*.vsix"), key=os.path.getmtime)


class CodeServer:
    def __init__(self, folder, port, browser, install):
        self.install = install
        self.folder = folder
        self.programs = folder / "bin"
        self._port = port
        self._browser = browser

    def configure(self, changes=None):
        """The user's settings: the usual ones, with these changes."""
        file = self.folder / "data" / "User" / "settings.json"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps({**SETTINGS, **(changes or {})}))
        (self.folder / "data" / "Machine" / "settings.json").unlink(missing_ok=True)

    def add_program(self, name, script):
        self.programs.mkdir(exist_ok=True)
        (self.programs / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.programs / name).chmod(0o755)

    @contextlib.contextmanager
    def without_python(self):
        hidden = self.programs.rename(self.folder / "hidden")
        try:
            yield
        finally:
            hidden.rename(self.programs)

    @contextlib.contextmanager
    def open(self, path, size=(1400, 900)):
        """A window on a folder or a .code-workspace file, in a browser profile of its own."""
        context = self._browser.new_context(
            viewport={"width": size[0], "height": size[1]}, permissions=["clipboard-read", "clipboard-write"]
        )
        page = context.new_page()
        try:
            yield Window(page, f"http://127.0.0.1:{self._port}", path)
        except Exception:
            page.screenshot(path=SCREENSHOTS / f"{path.name}.png")
            raise
        finally:
            with contextlib.suppress(Error):  # the page may refuse to leave
                page.goto("about:blank")  # a clean goodbye ends the extension host at once
            context.close()


@contextlib.contextmanager
def running_code_server(folder, vsix):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    program = Path(find_code_server())
    home = folder / "home"
    home.mkdir()
    (home / ".bashrc").write_text("PS1='$ '\n")
    environment = {
        "HOME": str(home),
        "SHELL": "/bin/bash",
        "LANG": "C.UTF-8",
        "PATH": os.pathsep.join([str(folder / "bin"), str(_system_without_python(folder))]),
        "EXTENSIONS_GALLERY": "{}",
        "GLOO_SOCKET_IFNAME": "lo",
        "PET_LOCAL_ADDR": "127.0.0.1",
    }
    # VS Code takes its environment from a login shell, where /etc/profile sets PATH afresh.
    (home / ".bash_profile").write_text(f"export PATH={shlex.quote(environment['PATH'])}\n")
    command = [program, "--user-data-dir", folder / "data", "--extensions-dir", folder / "extensions"]

    def install(package):
        subprocess.run([*command, "--install-extension", package], env=environment, check=True)

    install(vsix)
    options = ["--auth", "none", "--bind-addr", f"127.0.0.1:{port}", "--disable-telemetry", "--disable-update-check"]
    options += ["--disable-getting-started-override", "--disable-proxy"]

    with sync_playwright() as playwright, (folder / "code-server.log").open("w") as log:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=BROWSER_FLAGS)
        server = CodeServer(folder, port, browser, install)
        server.configure()
        # The tests' Python is on PATH, but not its `firstfault`: that must come from the .vsix.
        for name, module in {"python": "", "python3": "", "torchrun": "-m torch.distributed.run"}.items():
            server.add_program(name, f'exec {shlex.quote(sys.executable)} {module} "$@"')
        process = subprocess.Popen(command + options, env=environment, stdout=log, stderr=log, start_new_session=True)
        try:
            _wait_until_healthy(port)
            yield server
        finally:
            browser.close()
            os.killpg(process.pid, signal.SIGTERM)
            process.wait()


def _system_without_python(folder):
    """The system's programs, so that the tests alone decide which Python there is."""
    system = folder / "system"
    system.mkdir()
    programs = {program.name: program for place in ("/bin", "/usr/bin") for program in Path(place).iterdir()}
    programs["node"] = Path(find_code_server()).with_name("node")
    for name, program in programs.items():
        if not name.startswith("python"):
            (system / name).symlink_to(program)
    return system


def _wait_until_healthy(port):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(240):
        with contextlib.suppress(OSError), direct.open(f"http://127.0.0.1:{port}/healthz", timeout=30):
            return
        time.sleep(0.5)
    raise AssertionError("code-server did not start")
