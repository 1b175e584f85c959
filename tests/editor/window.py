"""One VS Code window, driven by the keys and clicks that a person would use."""

import itertools
import re
import time
from urllib.parse import quote, urlencode

from playwright.sync_api import Error as PlaywrightError
from playwright.sync_api import TimeoutError as PlaywrightTimeout
from playwright.sync_api import expect

PATIENCE_MS = 120_000  # the machine may be busy with other tests
STARTING_MS = 300_000
STEP_MS = 20_000
LOADS = 3
expect.set_options(timeout=PATIENCE_MS)


class Window:
    def __init__(self, page, address, path):
        self.page = page
        self.folder = path
        page.set_default_timeout(PATIENCE_MS)
        self.report = page.frame_locator("iframe.webview.ready:visible").frame_locator("#active-frame")
        self.toasts = page.locator(".notifications-toasts .notification-list-item")
        self.code = page.locator(".editor-instance .view-lines").first
        self.terminal = page.locator(".terminal-wrapper.active .xterm-rows")
        self.picks = page.locator(".quick-input-list .monaco-list-row")
        self.sidebar = page.locator(".part.sidebar")
        self._load(f"{address}/?{urlencode({'folder' if path.is_dir() else 'workspace': path})}")

    def wait_for_server(self, state="is running"):
        self.page.locator(f'.statusbar a[aria-label^="firstfault {state}"]').wait_for(timeout=STARTING_MS)

    def run(self, title):
        """A command from the palette."""
        self._choose(f">{title}", self._labelled(title))

    def write(self, name, text):
        (self.folder / name).write_text(text)
        return self.folder / name

    def open(self, name):
        self._choose(name, self._labelled(name))
        expect(self.page.locator(".editor-group-container.active .tab.active")).to_contain_text(name)
        if name.endswith(".py"):  # the tab comes before the text has the focus, and keys that are typed then are lost
            self.page.locator(f'.monaco-editor[data-uri$="/{quote(name)}"]:focus-within').wait_for()

    def go_to_line(self, line, column=1):
        self._choose(f":{line}:{column}", self.picks.filter(has_text=f"line {line}"))

    def choose_theme(self, name):
        self.run("Preferences: Color Theme")
        self.page.get_by_placeholder(re.compile("Select Color Theme")).fill(name)
        self._labelled(name).first.click()

    def tidy(self):
        if self.page.locator(".terminal-wrapper").count():
            self.run("Terminal: Kill All Terminals")
        while self.page.locator(".tab.dirty").count():
            self.page.locator(".tab.dirty").first.click()
            self.run("View: Revert and Close Editor")
            self.page.wait_for_timeout(300)
        if self.page.locator(".tab").count():
            self.run("View: Close All Editors")
        self.clear_toasts()

    def clear_toasts(self):
        if self.toasts.count():
            self.run("Notifications: Clear All Notifications")
            expect(self.toasts).to_have_count(0)

    def toast(self, text):
        found = self.toasts.filter(has_text=text)
        found.wait_for()
        return found

    def new_terminal(self):
        """Waits for shell integration, which marks the prompt."""
        self.run("Terminal: Create New Terminal (In Active Workspace)")
        self.page.locator(".terminal-wrapper.active .terminal-command-decoration").first.wait_for()

    def type_command(self, command):
        self.page.locator(".terminal-wrapper.active .xterm-helper-textarea").focus()
        self.page.keyboard.insert_text(command)
        self.page.keyboard.press("Enter")

    def terminal_row(self, text):
        row = self.terminal.locator("> div").filter(has_text=text).last
        row.wait_for()
        return row.bounding_box()

    def quick_fixes(self):
        """Opens the light bulb's menu. It can miss a key press that comes straight after a cursor move."""
        rows = self.page.locator(".action-widget .monaco-list-row.action")
        self.until(lambda: rows.count() > 0, lambda: self.page.keyboard.press("Control+."))
        return rows

    def apply_quick_fix(self, title):
        rows = self.quick_fixes()
        for _ in range(rows.count()):
            if re.search(title, self.page.locator(".action-widget .monaco-list-row.focused").inner_text()):
                self.page.keyboard.press("Enter")
                return
            self.page.keyboard.press("ArrowDown")
        raise AssertionError(f"no {title} among {rows.all_inner_texts()}")

    def problems(self):
        self.run("Problems: Focus on Problems View")
        return self.page.locator(".markers-panel .monaco-list-row")

    def clipboard(self):
        return self.page.evaluate("navigator.clipboard.readText()")

    def copy(self, text):
        self.page.locator(".part.statusbar").focus()  # a page that was closed may have taken the focus with it
        self.page.evaluate("text => navigator.clipboard.writeText(text)", text)

    def until(self, holds, attempt=lambda: None):
        """Repeats the attempt, ever more patiently, until the condition holds."""
        deadline = time.monotonic() + PATIENCE_MS / 1000
        for looks in itertools.count(10, 10):
            if holds():
                return
            assert time.monotonic() < deadline, "it never happened"
            attempt()
            for _ in range(looks):
                if not holds():
                    self.page.wait_for_timeout(200)

    def _load(self, address):
        """Tries VS Code's own start-up again if it fails. Nothing of firstfault's is waited for, or ever retried."""
        for attempts_left in reversed(range(LOADS)):
            try:
                self.page.goto(address, wait_until="commit")
                self.page.locator(".part.statusbar").wait_for()
                if not self.folder.is_dir():  # now and then the first load of a remote workspace file loses its folders
                    folders = self.page.locator(".explorer-folders-view .monaco-list-row")
                    folders.first.wait_for(timeout=STEP_MS if attempts_left else STARTING_MS)
                return
            except PlaywrightError:
                if not attempts_left:
                    raise

    def _ask(self, text):
        box = self.page.locator(".quick-input-box input")
        self.until(box.is_visible, lambda: self.page.keyboard.press("F1"))
        box.fill(text, timeout=STEP_MS)

    def _choose(self, typed, row):
        """Asks again, ever more patiently, while the row is missing.

        The list closes if a panel that is still loading takes the focus, and the first search for a new file is
        answered from the files of the search before.
        """
        deadline = time.monotonic() + PATIENCE_MS / 1000
        for attempt in itertools.count():
            try:
                self._ask(typed)
                row.first.wait_for(timeout=min(1000 * 2**attempt, STEP_MS))
                row.first.click(timeout=STEP_MS)
                return
            except PlaywrightTimeout:
                if time.monotonic() > deadline:
                    raise
                self.page.keyboard.press("Escape")

    def _labelled(self, label):
        return self.picks.filter(has=self.page.locator(".label-name").get_by_text(label, exact=True))
