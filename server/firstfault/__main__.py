"""Starts the command line, and turns every expected failure into one line and an exit status."""

import gc
import io
import os
import sys

UNUSABLE_INPUT = 2
INTERRUPTED = 130
PIPE_CLOSED = 141
_OBJECTS_BETWEEN_COLLECTIONS = 200_000


def main() -> None:
    # Start-up and exit make or free hardly any cycles, and looking for them costs a tenth of a short run.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        if sys.argv[1:2] == ["diagnose"]:  # which starts none of the user's programs, to inherit this
            os.environ["PYDANTIC_DISABLE_PLUGINS"] = "1"  # else it searches every installed package
        _prepare_streams()
        status = _run()
    except KeyboardInterrupt:
        status = INTERRUPTED
    gc.freeze()
    sys.exit(status)


def _prepare_streams() -> None:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # closed by the caller, as a daemon's often are
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), mode))
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _run() -> int:
    import click

    from firstfault.cli.app import app
    from firstfault_engine.errors import InputError

    # On Windows click expands `*`, `~` and `$NAME`, as no shell there does. A job's command must stay as it is.
    starts_job = sys.argv[1:2] in (["run"], ["probe"])
    try:
        status = app(prog_name="firstfault", standalone_mode=False, windows_expand_args=not starts_job)
        sys.stdout.flush()
    except InputError as error:
        return _refuse(str(error))
    except click.Abort as stop:
        return _close_pipe() if isinstance(stop.__cause__, BrokenPipeError) else INTERRUPTED
    except BrokenPipeError:
        return _close_pipe()
    except OSError as error:
        return _refuse(_explain(error))
    except MemoryError:
        return _refuse("ran out of memory; give it fewer files at a time")
    except click.UsageError as error:
        from firstfault.cli.usage import reworded

        return _refuse(f"{reworded(error.format_message())} (see firstfault --help)")
    return status if isinstance(status, int) else 0


def _close_pipe() -> int:
    _drop_unwritten_output()
    return PIPE_CLOSED


def _explain(error: OSError) -> str:
    try:
        sys.stdout.flush()
    except OSError:
        _drop_unwritten_output()
        return f"cannot write the output: {error.strerror}"
    try:
        os.getcwd()
    except FileNotFoundError:
        return "the current folder no longer exists; change to another one"
    return f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)


def _drop_unwritten_output() -> None:
    """Points standard output at the null device.

    Python flushes once more on exit, and would print a traceback about the same error.
    """
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _refuse(reason: str) -> int:
    from firstfault.render.words import printable

    print(f"firstfault: {printable(' '.join(reason.splitlines()))}", file=sys.stderr)
    return UNUSABLE_INPUT


if __name__ == "__main__":
    main()
