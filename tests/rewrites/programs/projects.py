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
    model_file: str | None = None  # where `Model` is defined
    pin: tuple[int, ...] | None = None


def project(seed):
    expand = Expander(models.GRAMMAR | scripts.GRAMMAR, seed)
    device = expand("$Device")
    for symbol in ("move", "autocast", "scaler"):
        expand.chosen[symbol.title()] = expand(f"${symbol}_{device}")
    build = expand.random.choices([_with_model, _flat, _pretrained], [84, 12, 4])[0]
    made = build(expand, device)
    files = {name: _restyled(text, expand.random) for name, text in made.files.items()} | {"pyproject.toml": ""}
    pins = [pin for pin in PINS if not features_after(pin, "\n".join(made.files.values()))]
    pin = expand.random.choice(pins) if expand.random.random() < 0.25 else None
    if pin:
        name, text = expand.random.choice(PIN_FILES)
        files[name] = text.format(".".join(map(str, pin)))
    return made._replace(files=files, pin=pin)


def definitions_in(text):
    """A model's file without the script that may follow the class."""
    return re.split(r"\n(?:device = |def main)", text)[0]


def _with_model(expand, device):
    model, script = _model(expand), expand(f"$device_{device}\n$script")
    helpers, body = section(script, "@top"), section(script)
    home = expand.random.choice(["main", "main", "model", "model", "nets.model"])
    model_file = f"{home.replace('.', '/')}.py"
    is_guarded = expand.random.random() < 0.5
    if is_guarded:
        body = f'def main():\n{_indented(body)}\nif __name__ == "__main__":\n    main()'
    if home == "main":
        files = {"main.py": _module(model, helpers, body)}
    else:
        files = {model_file: _module(model)}
        imported = f"from {home} import Model"
        if (names := re.findall(r"(?m)^(?:def|class) (\w+)", helpers)) and expand.random.random() < 0.6:
            files["utils.py"] = _module(imported if "Model(" in helpers else "", helpers)
            imports = re.findall(r"(?m)^(?:from|import) .*", helpers)
            helpers = "\n".join([*imports, f"from utils import {', '.join(names)}"])
        files["main.py"] = _module(imported, helpers, body)
    if home == "nets.model":
        files["nets/__init__.py"] = ""
    runs = [Run("main.py", (), device == "cuda")]
    if "--fp16" in body:
        runs.append(Run("main.py", ("--fp16",), device == "cuda"))
    expand.chosen["Move"] = ""
    if is_guarded or home != "main":
        for name in ("export.py", "check.py")[: expand.random.choice([0, 0, 1, 1, 2])]:
            files[name] = _module(expand(f"from {home} import Model\nx = $batch\n$mask\n$elsewhere"))
            runs.append(Run(name))
    return Project(files, runs, model_file)


def _flat(expand, device):
    """As in a notebook or a bug report: no class, and each layer and tensor is cast by itself."""
    blocks = "\n".join(expand(f"${kind}") for kind in _kinds(expand))
    lines = []
    for line in section(blocks, "@init").splitlines():
        line = re.sub(r'self\.register_buffer\("(\w+)", (.*?)(?:, persistent=False)?\)$', r"\1 = \2", line)
        line = re.sub(r"nn\.Parameter\((.*)\)", r"\1", line)
        is_cast = re.search(r"(nn|torch)\.", line) and not line.endswith(".bool()")
        lines.append(re.sub(r"= (.* [+*/] .*)", r"= (\1)", line) + expand("$Move$half") if is_cast else line)
    steps = f"{section(blocks)}\nout = x\nx = given"
    script = expand(f"$device_{device}\ndim, training = 12, False\n$mask\nx = given = $batch$half")
    uses = expand("$use*")
    text = _module(section(blocks, "@top"), section(uses, "@top"), script, *lines, steps, section(uses))
    return Project({"main.py": text.replace("self.", "")}, [Run("main.py", (), device == "cuda")])


def _pretrained(expand, _):
    return Project({"main.py": _module(expand("ids = torch.tensor([[1, 2, 3, 4]])\n$pretrained"))}, [Run("main.py")])


def _kinds(expand):
    count = expand.random.choice([1, 1, 1, 2, 2, 3])
    return dict.fromkeys(expand.random.choices(list(models.BLOCKS), list(models.BLOCKS.values()), k=count))


def _model(expand):
    """The source of `Model`. Each of its blocks is a class of its own, or a part of its `forward`."""
    classes, parts = [], []
    for kind in _kinds(expand):
        block = expand(f"${kind}")
        if expand.random.random() < 0.5:
            classes.append(_class(kind.title(), block))
            block = f"@init self.{kind}_block = {kind.title()}(dim)\nx = self.{kind}_block(x, mask)"
        parts.append(block)
    has_weights = re.search(r"nn\.(Linear|LayerNorm)", "\n".join(classes + parts))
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


def _restyled(text, random):
    """With other common spellings of the imports, and of the indentation."""
    style = random.randrange(12)
    if style == 0:
        text = re.sub(r"\bF\.", "nn.functional.", text).replace(
            "import torch.nn.functional as F", "import torch.nn as nn"
        )
    elif style == 1:
        text = text.replace("import torch.nn.functional as F", "from torch.nn import functional as F")
    elif style == 2 and "import torch.utils" not in text:
        text = re.sub(r"(?<!import )(?<!from )\btorch\.(?!float16\")", "th.", text).replace(
            "import torch\n", "import torch as th\n"
        )
    elif style == 3:
        text = re.sub(r"(?m)^(?:    )+", lambda margin: "  " * (len(margin[0]) // 4), text)
    return text


def _indented(text, levels=1):
    return textwrap.indent(text, "    " * levels)
