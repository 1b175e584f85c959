"""Jobs whose output goes to a file, run by a real shell and told to the server by a real LSP client."""

import subprocess
from pathlib import Path

import pytest

from editor.client import extension_in, until
from editor.programs import NAN, TRACEBACK

pytestmark = pytest.mark.asyncio

JOB = "sh train.sh"


def write_job(folder, errors, output="begun\n"):
    for name, text in {"output": output, "errors": errors}.items():
        (folder / name).write_text(text)
    (folder / "train.sh").write_text(f"cat output; cat errors >&2; exit {int(bool(errors))}")


async def run(editor, line):
    send = editor.start(line)
    await send("")
    done = subprocess.run(["bash", "-c", line], cwd=editor.folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    await send(done.stdout.decode(), ended=True, exitCode=done.returncode)


async def evidence(editor, diagnosis):
    place = (await editor.click(diagnosis, (await editor.buttons(diagnosis, "evidence"))[0])).open
    return Path(place.path), Path(place.path).read_text().split("\n")[place.line - 1]


async def test_the_failure_is_read_wherever_it_was_sent(tmp_path):
    write_job(tmp_path, TRACEBACK)
    async with extension_in(tmp_path) as editor:
        for line in [
            f"{JOB} &> 'all of it.log'",
            f"{JOB} >& both.log",
            f"{JOB} 2> err.log",
            f"{JOB} 2>&1 > only-output.log",
            f"{JOB} >a.log 2>b.log",
            f"{JOB} > run-$(date +%s).log 2>&1",
            f"{JOB} 2>&1 | tee shown.log",
            f"{JOB} |& tee -a quiet.log > /dev/null",
            f"{JOB} 2>&1 | tee filtered.log | grep begun",
            f"mkdir -p logs && cd logs && cd .. && nohup {JOB} > logs/out.log 2>&1",
            f"{JOB} > out.log 2>&1",
        ]:
            editor.noticed.clear()
            await run(editor, line)
            assert len(editor.noticed) == 1, line
            assert (await evidence(editor, *editor.noticed))[1].startswith("RuntimeError: mat1"), line

        [failed] = editor.noticed
        assert (await evidence(editor, failed))[0] == tmp_path / "out.log"
        write_job(tmp_path, "")
        await run(editor, f"{JOB} > out.log 2>&1")
        assert editor.noticed[-1].message.startswith("Fixed: ")
        assert (await evidence(editor, failed))[1].startswith("RuntimeError: mat1")  # in the copy that was kept


async def test_only_what_this_command_wrote_is_read(tmp_path):
    (tmp_path / "all.log").write_text(NAN + TRACEBACK)
    (tmp_path / "train.py").write_text("import torch\n")
    write_job(tmp_path, "")
    async with extension_in(tmp_path) as editor:
        await run(editor, f"{JOB} >> all.log 2>&1")
        assert editor.noticed == []

        send = editor.start("python train.py >> all.log 2>&1")
        await send("")
        with (tmp_path / "all.log").open("a") as log:
            log.write("loading\n")
        await send("", ended=True, exitCode=1)
        report = (await editor.ask("diagnoseTerminal", terminal=1)).report
        assert report.cause is None
        assert not any("2>&1" in item for item in report.missing)


async def test_a_file_is_followed_while_the_job_runs_and_after_nohup_has_returned(tmp_path):
    async with extension_in(tmp_path) as editor:
        await editor.start("python a.py > a.log", terminal=1)("")
        send = editor.start("nohup python b.py &", terminal=2)
        await send("")
        await send("[1] 4242\n", ended=True, exitCode=0)
        await editor.ask("terminalClosed", terminal=2)
        (tmp_path / "a.log").write_text(NAN)
        (tmp_path / "nohup.out").write_text(TRACEBACK)
        await until(lambda: len(editor.noticed) == 2)
        endings = {notice.message.rpartition("). ")[2] for notice in editor.noticed}
        assert endings == {"python a.py > a.log went wrong while running.", "nohup python b.py & went wrong."}


@pytest.mark.parametrize("target", ["run-$N.log", "./$LOG"])
async def test_a_name_with_a_variable_does_not_lead_to_another_jobs_file(tmp_path, target):
    (tmp_path / "run-1.log").write_text("begun\n")
    async with extension_in(tmp_path) as editor:
        send = editor.start(f"python train.py > {target} 2>&1")
        await send("")
        (tmp_path / "run-2.log").touch()
        (tmp_path / "run-1.log").write_text("begun\n" + TRACEBACK)
        await send("", ended=True, exitCode=0)
        assert editor.noticed == []
