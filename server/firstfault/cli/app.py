"""The commands of `firstfault`. Each returns its exit status, or None for 0."""

from collections.abc import Iterator
from contextlib import contextmanager

import click

from firstfault import __version__
from firstfault.cli.compare import compare
from firstfault.cli.diagnose import diagnose
from firstfault.cli.explain import explain
from firstfault.cli.lint import lint
from firstfault.cli.mcp import mcp
from firstfault.cli.probe import probe
from firstfault.cli.run import diagnose_cell, run
from firstfault.cli.verify import verify


@contextmanager
def _aborting() -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, BrokenPipeError) as stop:
        # click would answer the one with an empty line, and the other with status 1, which here means a fault.
        raise click.Abort from stop


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        """Returns them in the order given, where click would sort them."""
        return list(self.commands)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _aborting():  # --help and --version print here
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> object:
        with _aborting():
            return super().invoke(ctx)


# Some clients always pass --stdio, which is the only transport.
@click.command()
@click.option("--stdio", is_flag=True, hidden=True, expose_value=False)
def server() -> None:
    """Run the language server on standard input and output."""
    from firstfault.lsp.server import serve

    serve()


@click.group(
    cls=_Commands,
    commands=[run, diagnose_cell, diagnose, lint, probe, verify, compare, explain, mcp, server],
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(__version__, message="firstfault %(version)s", help="Print the version.")
@click.pass_context
def app(context: click.Context) -> None:
    """Say why a PyTorch run crashed, hung, turned NaN or does not learn, and which line to change."""
    if context.invoked_subcommand is None:
        print(context.get_help())
