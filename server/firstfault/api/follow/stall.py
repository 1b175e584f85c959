"""Marks a report as stalled, and adds the commands that collect every rank's stack."""

import shlex

from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.model.job_log import JobLog
from firstfault_engine.model.report import Report

# Every process of this user that has loaded torch, but for DataLoader workers, under a header that names its rank.
_DUMP_STACKS = (
    "for p in $(grep -ls libtorch_cpu /proc/[0-9]*/maps | cut -d/ -f3); do "
    "grep -qs pt_data_worker /proc/$p/comm && continue; {same_job}"
    'r=$(tr "\\0" "\\n" < /proc/$p/environ | sed -n "s/^{rank}=/rank /p"); '
    'echo "Stack of ${{r:-process}} (host $(uname -n), pid $p):"; py-spy dump --pid $p; done'
)
_SAME_SLURM_JOB = 'grep -qszx "SLURM_JOB_ID=$SLURM_JOB_ID" /proc/$p/environ || continue; '
_JOB_IN_NAME = lazy_pattern(r"slurm[-_](\d+)")
_JOB_IN_TEXT = lazy_pattern(r"(?i:slurm[_ ]job[_ ]?id)\W{1,3}(\d+)|Submitted batch job (\d+)|srun: job (\d+)")
_NUMBER_IN_NAME = lazy_pattern(r"[-_.](\d{3,})\.(?:out|err|log)$")


def as_stalled(report: Report, job: JobLog, silence: float, usual: float | None) -> Report:
    pace = f", after a step about every {duration(usual)}" if usual else ""
    note = (
        f"The job has printed nothing for {duration(silence)}{pace}. "
        "If it is no longer running, it ended without saying so."
    )
    verdict = "failure" if report.cause else "inconclusive"
    missing = [*_stack_commands(job), *([] if report.stops_at else report.missing)]
    stalled = {"verdict": verdict, "state": "stalled", "stops_at": None}
    return report.model_copy(update={**stalled, "missing": missing, "notes": [note, *report.notes]})


def _stack_commands(job: JobLog) -> list[str]:
    job_id = _slurm_job(job)
    if job_id is None:
        dump = _DUMP_STACKS.format(same_job="", rank="RANK")
        return [
            f"Every rank's stack. While the job hangs, run this on each of its nodes: `{dump} > stacks.txt`. "
            "Then run `firstfault diagnose stacks.txt`, which names the rank that differs.",
            "Where py-spy may not attach, start the job under `firstfault probe --light -- COMMAND`. "
            "`firstfault probe --stacks > stacks.txt` then collects the same.",
        ]
    # With one task to a GPU and no other launcher, only Slurm knows the ranks.
    tasks_are_ranks = any(line.task and line.task == line.rank for line in job.lines)
    dump = _DUMP_STACKS.format(same_job=_SAME_SLURM_JOB, rank="SLURM_PROCID" if tasks_are_ranks else "RANK")
    srun = f"srun --overlap --jobid {job_id} --ntasks-per-node 1"
    # A node's stacks are printed in one piece, so that those of several nodes do not mix.
    script = shlex.quote(f'stacks=$({dump}); printf "%s\\n" "$stacks"')
    return [
        f"Every rank's stack. While the job hangs, run `{srun} sh -c {script} > stacks.txt`. "
        "Then run `firstfault diagnose stacks.txt`, which names the rank that differs.",
        "Where py-spy may not attach, start the job under `firstfault probe --light -- COMMAND`. "
        f"`{srun} firstfault probe --stacks > stacks.txt` then collects the same.",
    ]


def _slurm_job(job: JobLog) -> str | None:
    """Returns the job's id, a placeholder for it, or None where nothing points to Slurm."""
    for line in reversed(job.lines):
        if found := _JOB_IN_TEXT.search(line.text):
            return found[found.lastindex or 0]
    for source in reversed(job.sources):
        if found := _JOB_IN_NAME.search(source):
            return found[1]
    if not any(line.task is not None or line.text.startswith(("srun:", "slurmstepd", "SLURM_")) for line in job.lines):
        return None
    return next((found[1] for source in job.sources if (found := _NUMBER_IN_NAME.search(source))), "<job id>")


def duration(seconds: float) -> str:
    return (
        f"{seconds / 60:.0f} minutes" if seconds >= 120 else f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.2g} s"
    )
