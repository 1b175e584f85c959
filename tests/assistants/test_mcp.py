"""`firstfault mcp`, through the SDK's own client over stdio."""

import json
import os
import subprocess
import sys

import pytest
from mcp import Client, StdioServerParameters

from editor import programs
from lsp.helpers import ATTENTION, HALVED

# Runs the command line, and notes each command that it starts, address that it uses and file that it changes.
AUDITED = """
import os, sys
record, sys.argv[1:] = open(sys.argv[1], "w", buffering=1), sys.argv[2:]
EVENTS = ("subprocess.", "os.exec", "os.system", "os.posix_spawn", "os.fork", "os.mkdir", "os.rename", "os.remove",
          "socket.connect", "socket.bind", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname")
def note(event, arguments):
    is_write = event == "open" and not isinstance(arguments[0], int) and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if is_write or event.startswith(EVENTS):
        print(event, arguments[0], file=record)
import firstfault.__main__, firstfault.cli.app, firstfault_engine.errors
sys.addaudithook(note)
firstfault.__main__.main()
"""
MAX_ANSWER = 24_000  # characters


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "my project"
    (folder / "many").mkdir(parents=True)
    (folder / "empty").mkdir()
    files = {
        "net.py": programs.NARROW_HEAD,
        "use_net.py": programs.USES_NET,
        "job.log": programs.NARROW_HEAD_ERROR,
        "rerun.log": "trained on 5\n",
        "my attention.py": ATTENTION + HALVED,
        "secret.py": ATTENTION.replace("    scores", '    log_in(password="Zq81hunter77")\n    scores') + HALVED,
        "broken.py": "def (",
        **{f"many/model_{number}.py": ATTENTION + HALVED for number in range(45)},
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    (folder / "weights.bin").write_bytes(bytes(range(256)) * 40)
    os.mkfifo(folder / "pipe.py")
    return folder


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


class Tools:
    def __init__(self, client):
        self._client = client

    async def answer(self, tool, **arguments):
        result = await self._client.call_tool(tool, arguments)  # which checks it against the tool's schema
        assert not result.is_error, result.content
        assert json.loads(result.content[0].text) == result.structured_content
        assert len(result.content[0].text) <= MAX_ANSWER
        return result.structured_content

    async def refusal(self, tool, **arguments):
        result = await self._client.call_tool(tool, arguments)
        assert result.is_error, (tool, arguments)
        assert len(result.content[0].text) < 1_000
        return result.content[0].text


async def diagnoses(tools):
    found = await tools.answer("diagnose", logs=["job.log"])
    assert (found["verdict"], found["has_patches"], found["cut"]) == ("failure", True, None)
    assert found["cause"]["origin"].endswith("net.py:8")
    assert "`self.head = nn.Linear(256, 2)`" in found["brief"]
    again = await tools.answer("diagnose", text=programs.NARROW_HEAD_ERROR, against="job.log", source="empty")
    assert (again["comparison"], again["cause"]["origin"]) == ("same-failure", None)
    rerun = await tools.answer("diagnose", logs=["rerun.log"], against="job.log", exit_code=0)
    assert (rerun["verdict"], rerun["comparison"]) == ("no-failure", "passed")
    huge = await tools.answer("diagnose", text="step 1 | loss 2.5\n" * 300_000 + programs.TRACEBACK, source="empty")
    assert "300006: RuntimeError: mat1 and mat2" in huge["brief"]


async def lints_and_explains(tools):
    found = await tools.answer("lint", paths=["my attention.py", "broken.py"])
    [finding] = found["findings"]
    assert (finding["rule"], finding["place"], found["cut"]) == ("attention-overflow", "my attention.py:6", None)
    assert [each.partition(":")[0] for each in found["skipped"]] == ["broken.py"]
    whole = await tools.answer("lint")
    assert whole["warnings"] == 47
    assert whole["cut"].startswith(f"{47 - len(whole['findings'])} findings")
    assert "Bad" in (await tools.answer("explain", query=finding["rule"]))["topics"][0]["article"]
    assert (await tools.answer("explain", query="CUDA out of memory"))["topics"][0]["id"] == "cuda-out-of-memory"
    assert (await tools.answer("explain", query="zzqx"))["topics"] == []


async def patches(tools):
    [exact] = (await tools.answer("patches", logs=["job.log"]))["patches"]
    rewrites = await tools.answer("patches", paths=["my attention.py", "secret.py"], unsafe=True)
    [rewrite] = rewrites["patches"]
    assert (exact["standing"], rewrite["standing"]) == ("exact", "unsafe")
    assert "hold a secret" in " ".join(rewrites["notes"])
    return exact["diff"] + rewrite["diff"]


async def refuses(tools):
    for tool, arguments, reason in [
        ("diagnose", {}, "either logs or text"),
        ("diagnose", {"logs": ["job.log"], "text": "x"}, "either logs or text"),
        ("diagnose", {"logs": ["gone.log"]}, "no such file"),
        ("diagnose", {"logs": ["x" * 100_000]}, "too long"),
        ("diagnose", {"logs": ["a\0b"]}, "null"),
        ("diagnose", {"logs": ["empty"]}, "no log to read"),
        ("diagnose", {"logs": ["weights.bin"]}, "weights.bin"),
        ("diagnose", {"logs": ["net.py"]}, "not a log"),
        ("diagnose", {"logs": ["pipe.py"]}, "pipe or a device"),
        ("diagnose", {"logs": ["/dev/stdin"]}, "pipe or a device"),
        ("diagnose", {"logs": ["job.log"], "against": "pipe.py"}, "pipe or a device"),
        ("diagnose", {"logs": ["job.log"], "against": "rerun.log"}, "shows no failure"),
        ("diagnose", {"logs": ["job.log"], "source": "net.py"}, "no such source folder"),
        ("diagnose", {"logs": "job.log"}, "logs"),
        ("diagnose", {"text": "x", "exit_code": "soon"}, "exit_code"),
        ("lint", {"paths": ["gone.py"]}, "no such file"),
        ("lint", {"paths": ["pipe.py"]}, "pipe or a device"),
        ("lint", {"paths": ["empty"]}, "could be checked"),
        ("lint", {"paths": ["weights.bin"]}, "could be checked"),
        ("lint", {"paths": [3]}, "paths"),
        ("explain", {}, "query"),
        ("explain", {"query": " "}, "give an id"),
        ("explain", {"query": "word " * 100_000}, "too long"),
        ("patches", {"paths": ["/dev/stdin"]}, "pipe or a device"),
        ("patches", {"logs": ["job.log"], "paths": ["net.py"]}, "as source"),
        ("patches", {"unsafe": "perhaps"}, "unsafe"),
    ]:
        assert reason in await tools.refusal(tool, **arguments)


@pytest.mark.asyncio
async def test_every_tool_answers_or_refuses_and_none_changes_anything(project, tmp_path):
    record, home, before = tmp_path / "record.txt", tmp_path / "home", contents(project)
    home.mkdir()
    arguments = ["-c", AUDITED, str(record), "mcp", str(project)]
    server = StdioServerParameters(command=sys.executable, args=arguments, cwd=home, env={"HOME": str(home)})
    async with Client(server) as client:
        listed = (await client.list_tools()).tools
        assert [tool.name for tool in listed] == ["diagnose", "lint", "explain", "patches"]
        assert all(tool.annotations.read_only_hint and tool.output_schema and tool.description for tool in listed)
        tools = Tools(client)
        await refuses(tools)
        await diagnoses(tools)
        await lints_and_explains(tools)
        diff = await patches(tools)
    assert (record.read_text(), contents(home), contents(project)) == ("", {}, before)

    subprocess.run(["patch", "-p1"], cwd=project, input=diff, text=True, check=True)
    assert "Linear(144, 2)" in (project / "net.py").read_text()
    assert "scaled_dot_product_attention" in (project / "my attention.py").read_text()


def test_without_the_sdk_it_says_what_to_install():
    program = "import sys; sys.modules['mcp'] = None; from firstfault.__main__ import main; main()"
    done = subprocess.run([sys.executable, "-c", program, "mcp"], input="", capture_output=True, text=True, check=False)
    [line] = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (2, "")
    assert line.endswith("pip install 'firstfault[mcp]'")
