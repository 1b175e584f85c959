"""The commands of `firstfault`."""

from typing import Annotated

import typer

from firstfault import __version__
from firstfault.cli.compare import compare
from firstfault.cli.diagnose import diagnose
from firstfault.cli.explain import explain
from firstfault.cli.lint import lint
from firstfault.cli.mcp import mcp
from firstfault.cli.probe import probe
from firstfault.cli.run import diagnose_cell, run
from firstfault.cli.verify import verify

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(context_settings={"allow_interspersed_args": False})(run)
# Typer suggests hidden commands too, so this name is like no other.
app.command("report-on-failed-notebook-cell", hidden=True)(diagnose_cell)
app.command()(diagnose)
app.command()(lint)
app.command(context_settings={"allow_interspersed_args": False})(probe)
app.command()(verify)
app.command()(compare)
app.command()(explain)
app.command()(mcp)


@app.command()
def server(stdio: Annotated[bool, typer.Option("--stdio", hidden=True)] = True) -> None:
    """Run the language server on standard input and output."""
    # Some clients always pass --stdio, which is the only transport.
    from firstfault.lsp.server import serve

    serve()


@app.callback(invoke_without_command=True)
def main(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Say why a PyTorch run crashed, hung, turned NaN or does not learn, and which line to change."""
    if version:
        print(f"firstfault {__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())
