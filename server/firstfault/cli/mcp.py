"""`firstfault mcp`."""

import os
import sys
from pathlib import Path

import click

from firstfault_engine.errors import InputError


@click.command()
@click.argument("folder", metavar="[DIR]", type=click.Path(path_type=Path), required=False)
def mcp(folder: Path | None) -> None:
    """Run the MCP server for coding assistants. It offers diagnose, lint, explain and patches, over stdio.

    DIR is the project; the current folder by default.
    """
    if folder and not folder.is_dir():
        raise InputError(f"{folder}: no such folder")
    sys.dont_write_bytecode = True  # the server writes no file
    try:
        from firstfault.mcp.server import serve
    except ImportError as error:
        if (error.name or "").partition(".")[0] != "mcp":
            raise
        raise InputError(
            "the MCP server needs version 2 of the MCP SDK, and Python 3.11 or later: pip install 'firstfault[mcp]'"
        ) from None
    os.chdir(folder or ".")
    serve(Path.cwd())
