"""Puts models and scripts together as the files of a project."""

import re
import textwrap
from typing import NamedTuple

from rewrites.programs import models, scripts
from rewrites.programs.expansion import Expander, section
from rewrites.programs.versions import features_after

IMPORTS = {
    r"\bmath\.": "import math",
    r"\bOptional\[": "from typing import Optional",
    r"\bnp\.": "import numpy as np",
    r"\btorch\.": "import torch",
    r"\bF\.": "import torch.nn.functional as F",
    r"(?<!\.)\bnn\.": "from torch import nn",
}
PINS = [(1, 9, 1), (1, 11, 0), (1, 13, 1), (2, 0, 1), (2, 1, 2), (2, 2, 2), (2, 3, 1), (2, 6, 0)]
PIN_FILES = [
    ("requirements.txt", "numpy\ntorch=={}\n"),
    ("requirements.txt", "torch=={}+cu118  # the cluster's driver\n"),
    ("pyproject.toml", '[project]\nname = "demo"\nversion = "0"\ndependencies = ["torch=={}"]\n'),
    ("environment.yml", "dependencies:\n  - python=3.9\n  - pytorch={}\n"),
]


class Run(NamedTuple):
    script: str
    arguments: tuple[str, ...] = ()
    on_cuda: bool = False


class Project(NamedTuple):
    files: dict[str, str]
    runs: list[Run]
    model_module: str | None = None  # where `Model` can be imported from, without running a script
    pin: tuple[int, ...] | None = None

    @property
    def model_file(self):
        return f"{(self.model_module or 'main').replace('.', '/')}.py"


def project(seed):
    expand = Expander(models.GRAMMAR | scripts.GRAMMAR, seed)
    device = expand("$Device")
    for symbol in ("move", "autocast", "scaler"):
        expand.chosen[symbol.title()] = expand(f"${symbol}_{device}")
    if expand.random.random() < 0.05:
        script = expand("ids = torch.tensor([[1, 2, 3, 4]])\n$pretrained")
        return Project({"main.py": _module(script), "pyproject.toml": ""}, [Run("main.py")])

    model, script = _model(expand), expand(f"$device_{device}\n$script")
    layout = expand.random.choice(["script", "main", "modules", "modules", "package"])
    definitions, body = section(script, "@top"), section(script)
    if layout == "main" or (layout != "script" and expand.random.random() < 0.5):
        body = f'def main():\n{_indented(body)}\nif __name__ == "__main__":\n    main()'
    home = {"script": None, "main": "main", "modules": "model", "package": "nets.model"}[layout]
    if home in (None, "main"):
        files = {"main.py": _module(model, definitions, body)}
    else:
        files = {
            f"{home.replace('.', '/')}.py": _module(model),
            "main.py": _module(f"from {home} import Model", definitions, body),
        }
    if layout == "package":
        files["nets/__init__.py"] = ""
    runs = [Run("main.py", (), device == "cuda")]
    if "--fp16" in body:
        runs.append(Run("main.py", ("--fp16",), device == "cuda"))
    expand.chosen["Move"] = ""
    for name in ("export.py", "check.py")[: expand.random.choice([0, 0, 1, 1, 2]) if home else 0]:
        files[name] = _module(expand(f"from {home} import Model\nx = $batch\n$mask\n$elsewhere"))
        runs.append(Run(name))

    files["pyproject.toml"] = ""
    pins = [pin for pin in PINS if not features_after(pin, "\n".join(files.values()))]
    pin = expand.random.choice(pins) if expand.random.random() < 0.25 else None
    if pin:
        name, text = expand.random.choice(PIN_FILES)
        files[name] = text.format(".".join(map(str, pin)))
    return Project(files, runs, home, pin)


def _model(expand):
    """The source of `Model`. Each of its blocks is a class of its own, or a part of its `forward`."""
    count = expand.random.choice([1, 1, 1, 2, 2, 3])
    kinds = dict.fromkeys(expand.random.choices(list(models.BLOCKS), list(models.BLOCKS.values()), k=count))
    classes, parts = [], []
    for kind in kinds:
        block = expand(f"${kind}")
        if expand.random.random() < 0.5:
            classes.append(_class(kind.title(), block))
            block = f"@init self.{kind}_block = {kind.title()}(dim)\nx = self.{kind}_block(x, mask)"
        parts.append(block)
    has_weights = re.search(r"nn\.(Linear|LayerNorm|Parameter)", "\n".join(classes + parts))
    parts.append("@init self.head = nn.Linear(dim, dim)")
    if not has_weights or expand.random.random() < 0.5:
        parts.append("x = self.head(x)")
    return "\n".join([*classes, _class("Model", "\n".join(parts))])


def _class(name, block):
    return f"""\
{section(block, "@top")}
class {name}(nn.Module):
    def __init__(self, dim=12):
        super().__init__()
{_indented(section(block, "@init"), 2)}

    def forward(self, x, mask):
{_indented(section(block), 2)}
        return x
"""


def _module(*parts):
    text = "\n".join(filter(None, parts))
    imports = [line for pattern, line in IMPORTS.items() if re.search(pattern, text)]
    return "\n".join([*imports, text, ""])


def _indented(text, levels=1):
    return textwrap.indent(text, "    " * levels)
