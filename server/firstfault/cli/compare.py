"""`firstfault compare`."""

import click

from firstfault.cli.verify import python_option


@click.command()
@click.argument("module")
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option("--backend", metavar="NAME", default="inductor", help="The torch.compile backend.")
@python_option
def compare(module: str, inputs: tuple[str, ...], backend: str, python: str | None) -> int:
    """Tell whether the compiler is at fault. Runs fp32, fp16 and bf16, eager and compiled; exits 0 if all agree.

    MODULE is such as 'nn.LayerNorm(768)' or 'model.py:Block(64)', and each INPUT such as 'torch.randn(2, 768)' or a
    saved batch.pt.
    """
    from firstfault.api.probing.comparing import compare_module

    return compare_module(module, inputs, backend, python)
