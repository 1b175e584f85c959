"""`firstfault probe`."""

import sys
from pathlib import Path

import click

from firstfault_engine.errors import InputError


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", metavar="-- COMMAND...", nargs=-1)
@click.option("--light", is_flag=True, help="Check only module outputs, loss and gradients, and report loss spikes.")
@click.option("--from-step", metavar="N", default=1, help="Check nothing before step N.")
@click.option("--headroom", is_flag=True, help="At the end, print how near each layer came to the fp16 limit.")
@click.option("--keep-going", is_flag=True, help="Report faults and let the run go on.")
@click.option(
    "--save",
    metavar="DIR",
    type=click.Path(path_type=Path),
    help="Save the first fault's operands, and a script that repeats it.",
)
@click.option("--stacks", is_flag=True, help="Instead, print the stacks of a probed job that runs on this machine.")
def probe(
    command: tuple[str, ...],
    light: bool,
    from_step: int,
    headroom: bool,
    keep_going: bool,
    save: Path | None,
    stacks: bool,
) -> int:
    """Stop a training command at its first Inf or NaN. Names the operation that made it, and its line.

    COMMAND is the training command, unchanged.
    """
    from firstfault.api.probing.launching import run_probed

    if stacks and command:
        raise InputError("--stacks takes no command: run it in another shell, while the probed job is running")
    if stacks:
        _print_stacks()
        return 0
    if not command:
        raise InputError("give the command to run, as in: firstfault probe -- python train.py")
    return run_probed(command, light=light, from_step=from_step, headroom=headroom, keep_going=keep_going, save=save)


def _print_stacks() -> None:
    from firstfault.api.probing.stacks import probed_stacks

    stacks, other_jobs = probed_stacks()
    print("\n\n".join(stacks))
    if other_jobs:
        print(f"firstfault: other probed jobs on this machine were left out: {other_jobs}", file=sys.stderr)
