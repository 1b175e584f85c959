"""How fast lint is, and how much memory it takes. Exits 1 if a target is missed.

    python bench/lint_speed.py [--package FOLDER] [--repos FOLDER] [--only PART]...

`--repos` holds checkouts of yolov5 and open_clip. The whole command is timed there on the clock,
in turns with that of an earlier commit of this repository.

The package is the installed transformers by default, and is timed in CPU time. Edits go to the real server over stdio
and are timed on the clock, so they need a quiet machine. Linux only.

A timed edit types a line of hand-written attention into a `forward`, just after another keystroke. The clock stops when
the server first shows the warnings that it ends up with, so a quick draft counts only if it was right.
"""

import argparse
import ast
import importlib.util
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from operator import itemgetter
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

BASELINE = "fb96538"
REPOSITORIES, REPEATS = ("yolov5", "open_clip"), 2
MAX_OF_BASELINE, MAX_OF_BASELINE_UNCHANGED = 0.5, 0.1
MAX_RATIO = 4.0
MAX_MEGABYTES = 1000
MAX_EDIT_MS = 100.0
MAX_GROWTH = 1.1
REAL_FILES, EDITS_PER_FILE, MORE_COPIES = 12, 5, 3
SECONDS_BETWEEN_KEYS, SECONDS_TO_SETTLE = 0.08, 0.7

Result = tuple[str, float, float]  # what was measured, its value and the most that it may be
Timed = tuple[float, bool]  # milliseconds until an edit's warnings were shown, and whether its own line has one

BLOCK = """

class Block{n}(nn.Module):
    def __init__(self, dim, heads=4):
        super().__init__()
        self.heads, self.scale = heads, (dim // heads) ** -0.5
        self.norm = nn.LayerNorm(dim)
        self.qkv = nn.Linear(dim, 3 * dim)
        self.out = nn.Linear(dim, dim)
        self.mlp = nn.Sequential(nn.Linear(dim, 4 * dim), nn.GELU(), nn.Linear(4 * dim, dim))

    def forward(self, x, mask=None):
        batch, length, dim = x.shape
        q, k, v = self.qkv(self.norm(x)).view(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
{attention}
        x = x + self.out(mixed.transpose(1, 2).reshape(batch, length, dim))
        return x + self.mlp(x)
"""
MANUAL = """\
        scores = q @ k.transpose(-2, -1) * self.scale
        if mask is not None:
            scores = scores + mask
        mixed = scores.softmax(dim=-1) @ v"""
FUSED = """\
        if mask is not None:
            mask = mask[:, None]
        q = q * self.scale
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=1.0)"""


def main() -> int:
    parts = {"package": whole_package, "real-edits": real_edits, "dense-edits": dense_edits, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--package", type=Path, default=Path(importlib.util.find_spec("transformers").origin).parent)
    parser.add_argument("--repos", type=Path)
    parser.add_argument("--only", action="append", choices=["repos", *parts])
    arguments = parser.parse_args()
    if arguments.repos:
        parts = {"repos": lambda _, folder: repositories(arguments.repos, folder), **parts}
    elif "repos" in (arguments.only or ()):
        parser.error("--only repos needs --repos")
    missed = False
    for part in arguments.only or parts:
        with tempfile.TemporaryDirectory() as folder:
            for name, value, limit in parts[part](arguments.package, Path(folder)):
                print(f"{name}: {value:.2f} (at most {limit:g}){'  MISSED' if value > limit else ''}", flush=True)
                missed |= value > limit
    return int(missed)


def repositories(repos: Path, folder: Path) -> Iterator[Result]:
    """The best of a few runs each. An untimed one comes first, which compiles the code."""
    packages = ["server", "rules", "engine"]
    archive = subprocess.check_output(["git", "archive", BASELINE, *packages], cwd=Path(__file__).parents[1])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    baseline = {"PYTHONPATH": os.pathsep.join(str(folder / name) for name in packages)}
    (small := folder / "small").mkdir()
    (small / "train.py").write_text("import torch\n")
    for environment in (baseline, {"XDG_CACHE_HOME": str(folder)}):
        timed_lint(small, ".", environment)
    for name in REPOSITORIES:
        rounds = []
        for count in range(REPEATS):
            ours = {"XDG_CACHE_HOME": str(folder / f"cache{count}")}
            rounds.append([timed_lint(repos / name, ".", environment) for environment in (baseline, ours, ours)])
        old, first, again = map(min, zip(*rounds, strict=True))
        for label, (clock, cpu) in {BASELINE: old, "now": first, "unchanged": again}.items():
            print(f"{name}, {label}: {clock:.2f} s, {cpu:.2f} s of CPU")
        yield f"{name} / {BASELINE}", first[0] / old[0], MAX_OF_BASELINE
        yield f"{name}, unchanged / {BASELINE}", again[0] / old[0], MAX_OF_BASELINE_UNCHANGED


def whole_package(package: Path, folder: Path) -> Iterator[Result]:
    """The whole command: in a copy that is its own project, and on the package where it is, from another folder."""
    copy = shutil.copytree(package, folder / package.name, ignore=shutil.ignore_patterns("__pycache__"))
    files = list(copy.rglob("*.py"))
    parsing = cpu_seconds(lambda: sum(ast.parse(path.read_bytes()) is None for path in files))
    print(f"{package.name}: {len(files)} files, ast.parse {parsing:.1f} s")
    (elsewhere := folder / "elsewhere").mkdir()
    for label, start, path in (("lint .", copy, "."), ("lint from another folder", elsewhere, str(package))):
        clock, cpu = timed_lint(start, path, {"XDG_CACHE_HOME": str(folder / "cache")})
        print(f"{label}: {cpu:.1f} s of CPU; {clock:.1f} s on the clock, {clock / parsing:.1f} times ast.parse")
        yield f"{label} / ast.parse", cpu / parsing, MAX_RATIO
    _, cpu = timed_lint(copy, ".", {"XDG_CACHE_HOME": str(folder / "cache")}, "--hints")
    print(f"lint . --hints, which also builds each hint's fixes: {cpu:.1f} s, {cpu / parsing:.1f} times ast.parse")
    yield "peak memory, MB", resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6, MAX_MEGABYTES


def timed_lint(folder: Path, path: str, environment: dict[str, str], *options: str) -> tuple[float, float]:
    """Seconds on the clock, and of CPU."""
    command = [sys.executable, "-m", "firstfault", "lint", path, *options]
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | environment
    start, cpu = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    run = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    assert run.returncode < 2 and "arning" in run.stdout, run.stderr
    return time.perf_counter() - start, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu


def real_edits(package: Path, folder: Path) -> Iterator[Result]:
    """The package's model files that are nearest to 2,000 lines, edited while the whole of it is being indexed."""
    copy = shutil.copytree(package, folder / package.name, ignore=shutil.ignore_patterns("__pycache__"))
    for count in range(MORE_COPIES):  # the index of one would be complete before the last edit
        shutil.copytree(copy, folder / f"copy{count}" / package.name, copy_function=os.link)
    files = sorted(copy.rglob("modeling_*.py"), key=lambda path: (abs(path.read_bytes().count(b"\n") - 2000), path))
    waits = []
    for path in files[:REAL_FILES]:
        with editor_on(path, folder) as editor:  # a server for each, so that none is done with its index
            timed = [editor.timed_edit(*edit) for edit in attention_edits(path, EDITS_PER_FILE)]
            assert editor.is_busy(), "the index was complete before the last edit"
        print(f"{path.name}: {summary(timed)}", flush=True)
        waits += timed
    yield from waiting_times("edit of a real 2,000-line model while indexing", waits)


def dense_edits(_: Path, folder: Path) -> Iterator[Result]:
    """The hard case: 2,000 made-up lines with no comment, every one of which fp16 reaches from another file."""
    path = dense_model(folder, blocks=100)
    with editor_on(path, folder) as editor:
        editor.await_warning()
        timed = [editor.timed_edit(*edit) for edit in attention_edits(path, 4 * EDITS_PER_FILE)]
        lines = enumerate(path.read_text().splitlines())
        upcast = "        q, k = q.float(), k.float()\n"
        cures = [editor.timed_edit(number, upcast)[0] for number, line in lines if "scores = q @" in line]
    print(f"dense model: {summary(timed)}")
    print(f"an edit that ends the warning of another line waits for the full check: {statistics.median(cures):.0f} ms")
    yield from waiting_times("edit of a dense 2,000-line model, all in fp16", timed)


def attention_edits(path: Path, how_many: int) -> list[tuple[int, str]]:
    """Lines to type, each with its place: before the last statement of a `forward`, spread evenly over the file."""
    functions = (node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.FunctionDef))
    forwards = [node for node in functions if node.name == "forward" and len(node.args.args) > 1]
    edits = []
    for count in range(how_many):
        function = forwards[(len(forwards) - 1) * count // (how_many - 1)]
        last, x = function.body[-1], function.args.args[1].arg
        attention = f"typed = torch.softmax({x} @ {x}.transpose(-2, -1), dim=-1) @ {x}\n"
        edits.append((last.lineno - 1, " " * last.col_offset + attention))
    return edits


def waiting_times(what: str, timed: list[Timed]) -> Iterator[Result]:
    """Only of the edits that brought a warning: the others need no work to be shown right."""
    waits = [wait for wait, has_warning in timed if has_warning]
    yield f"{what} ({len(waits)} edits), median, ms", statistics.median(waits), MAX_EDIT_MS
    yield "the same, 90th percentile, ms", statistics.quantiles(waits, n=10)[-1], MAX_EDIT_MS


def memory(_: Path, folder: Path) -> Iterator[Result]:
    """10,000 edits in bursts of 25. Each burst has a cancelled request, and is linted before the next."""
    megabytes = {}
    with editor_on(dense_model(folder, blocks=2), folder) as editor:
        for count in range(1, 10_001):
            editor.replace_lines(0, 1 - count % 2, f"edit = {count}\n" if count % 2 else "")
            if count % 25 == 0:
                place = {"line": editor.await_warning()["range"]["start"]["line"], "character": 20}
                where = {"range": {"start": place, "end": place}, "context": {"diagnostics": []}}
                editor.send("textDocument/codeAction", {"textDocument": {"uri": editor.uri}, **where}, id=count)
                editor.send("$/cancelRequest", {"id": count})
            if count in (1000, 10_000):
                megabytes[count] = editor.resident_megabytes()
    print(f"server: {megabytes[1000]:.1f} MB after 1,000 edits, {megabytes[10_000]:.1f} MB after 10,000")
    yield "memory after 10,000 edits / after 1,000", megabytes[10_000] / megabytes[1000], MAX_GROWTH


def dense_model(folder: Path, blocks: int) -> Path:
    classes = "".join(BLOCK.format(n=n, attention=FUSED if n % 20 else MANUAL) for n in range(blocks))
    layers = ", ".join(f"model.Block{n}(64)" for n in range(blocks))
    (folder / "train.py").write_text(f"import model, torch\nnet = torch.nn.Sequential({layers}).half()\n")
    (folder / "model.py").write_text("import torch\nfrom torch import nn\n" + classes)
    return folder / "model.py"


class Editor:
    """The least that a client can be, so that next to none of the time is its own."""

    def __init__(self, server: subprocess.Popen[bytes], path: Path) -> None:
        self.server, self.uri, self.version = server, path.as_uri(), 1
        self.inbox: SimpleQueue[tuple[float, dict[str, Any]]] = SimpleQueue()
        threading.Thread(target=self._receive, daemon=True).start()

    def send(self, method: str, params: object, **more: object) -> None:
        body = json.dumps({"jsonrpc": "2.0", "method": method, "params": params, **more}).encode()
        self.server.stdin.write(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
        self.server.stdin.flush()

    def diagnostics(self) -> list[dict[str, Any]]:
        while (params := self.inbox.get(timeout=60)[1].get("params", {})).get("version") != self.version:
            pass
        return params["diagnostics"]

    def await_warning(self) -> dict[str, Any]:
        while not (warnings := [item for item in self.diagnostics() if item["severity"] == 2]):
            pass
        return warnings[0]

    def replace_lines(self, first: int, count: int, text: str) -> None:
        self.version += 1
        span = {"start": {"line": first, "character": 0}, "end": {"line": first + count, "character": 0}}
        document = {"uri": self.uri, "version": self.version}
        self.send(
            "textDocument/didChange", {"textDocument": document, "contentChanges": [{"range": span, "text": text}]}
        )

    def timed_edit(self, line: int, text: str) -> Timed:
        self.replace_lines(line, 0, "\n")
        time.sleep(SECONDS_BETWEEN_KEYS)
        start = time.perf_counter()
        self.replace_lines(line, 0, text)
        shown = self._shown_until_quiet()
        settled = shown[-1][1]
        for when, warnings in reversed(shown):
            if warnings != settled:
                break
            since = when
        self.replace_lines(line, 2, "")
        self._shown_until_quiet()
        return 1000 * (since - start), any(place["start"]["line"] == line for place, *_ in settled)

    def is_busy(self) -> bool:
        before = self._cpu_seconds()
        time.sleep(SECONDS_TO_SETTLE / 2)
        return self._cpu_seconds() - before > 0.01

    def resident_megabytes(self) -> float:
        return int(Path(f"/proc/{self.server.pid}/statm").read_text().split()[1]) * resource.getpagesize() / 1e6

    def _shown_until_quiet(self) -> list[tuple[float, list[tuple[Any, ...]]]]:
        """Each set of warnings for the current version, with the time when it came."""
        shown = []
        with suppress(Empty):
            while True:
                when, message = self.inbox.get(timeout=SECONDS_TO_SETTLE if shown else 60)
                if (params := message.get("params", {})).get("version") == self.version:
                    shown.append((when, list(map(itemgetter("range", "severity", "message"), params["diagnostics"]))))
        return shown

    def _receive(self) -> None:
        while header := self.server.stdout.readline():
            headers = dict(line.split(b": ") for line in [header, *iter(self.server.stdout.readline, b"\r\n")])
            body = self.server.stdout.read(int(headers[b"Content-Length"]))
            self.inbox.put((time.perf_counter(), json.loads(body)))

    def _cpu_seconds(self) -> float:
        return time.clock_gettime(~self.server.pid << 3 | 2)  # as clock_getcpuclockid(3) numbers it


@contextmanager
def editor_on(path: Path, folder: Path) -> Iterator[Editor]:
    command = [sys.executable, "-m", "firstfault", "server"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        try:
            editor = Editor(server, path)
            editor.send("initialize", {"capabilities": {}, "rootUri": folder.as_uri(), "processId": None}, id=0)
            editor.inbox.get(timeout=60)
            editor.send("initialized", {})
            document = {"uri": editor.uri, "languageId": "python", "version": 1, "text": path.read_text("utf-8")}
            editor.send("textDocument/didOpen", {"textDocument": document})
            editor.diagnostics()
            yield editor
        finally:
            server.kill()


def summary(timed: list[Timed]) -> str:
    return "ms until shown: " + " ".join(
        f"{wait:.0f}" if has_warning else f"({wait:.0f})" for wait, has_warning in timed
    )


def cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


if __name__ == "__main__":
    sys.exit(main())
