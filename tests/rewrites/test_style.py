"""A rewrite reads as if the file's author had written it."""

import json
import textwrap

import pytest
import torch

from firstfault_engine.fixes.fixing import fix_paths
from rewrites.helpers import execute, fixed, linter_for, model_source, offered, warnings_in

RULE = "attention-overflow"
BODY = """

def attend(q, k, v):
    scores = q @ k.mT * 0.5  # naïve 🙂
    weights = scores.softmax(-1)
    return (weights @ v).flatten(1)


def run(x):
    return attend(x.half(), x.half(), x.half())
"""


@pytest.mark.parametrize(
    ("imports", "call"),
    [
        ("import torch.nn.functional as Fn\nimport torch", "Fn."),
        ("from torch.nn import functional", "functional."),
        ("import torch\nfrom torch import nn", "nn.functional."),
        ("import torch as th", "th.nn.functional."),
        ("from torch.nn.functional import scaled_dot_product_attention", "return "),
        ("import torch\nimport torch.nn.functional as scores", "torch.nn.functional."),
        (
            "from typing import TYPE_CHECKING\nimport torch\nif TYPE_CHECKING:\n    import torch.nn.functional as F",
            "torch.nn.functional.",
        ),
    ],
)
def test_the_authors_alias_is_used_and_no_import_added(tmp_path, imports, call):
    after = fixed(tmp_path, imports + BODY, RULE, "sdpa")
    assert after.startswith(imports + "\n\ndef attend")
    assert f"{call}scaled_dot_product_attention(" in after
    assert execute(after)["run"](torch.ones(1, 2, 4)).isfinite().all()


def test_torch_is_imported_only_when_needed(tmp_path):
    source = '"""Attention."""\n\nfrom __future__ import annotations\n\nfrom torch import nn' + BODY
    assert "\n\nimport torch\nfrom torch import nn\n" in fixed(tmp_path, source, RULE, "fp32-attention")
    assert "import torch\n" not in fixed(tmp_path, source, RULE, "sdpa")


@pytest.mark.parametrize("fix", ["sdpa", "fp32-attention"])
@pytest.mark.parametrize(("indent", "newline"), [("\t", "\n"), ("  ", "\r\n"), ("\t", "\r")])
def test_indentation_and_line_ends_are_kept(tmp_path, fix, indent, newline):
    def restyled(text):
        return text.replace("    ", indent).replace("\n", newline)

    source = "import torch.nn.functional as F" + BODY
    assert fixed(tmp_path, restyled(source), RULE, fix) == restyled(fixed(tmp_path, source, RULE, fix))


def test_the_whole_result(tmp_path):
    source = textwrap.dedent("""\
        import torch
        import torch.nn.functional as F


        def attend(q, k, v, bias=None):
            # Compare every query with every key.
            scores = q @ k.transpose(-2, -1) / 8

            if bias is not None:
                scores = scores + bias

            weights = scores.softmax(dim=-1)
            return (weights @ v).flatten(1)


        attend(*torch.ones(3, 2, 4).half().unbind())
    """)
    head, tail = source[: source.index("    scores = q")], source[source.index("\n\nattend(") :]
    assert fixed(tmp_path, source, RULE, "sdpa") == head + (
        "    attended = F.scaled_dot_product_attention(\n"
        "        q, k, v, attn_mask=None if bias is None else bias.type_as(q), scale=1 / 8\n"
        "    )\n"
        "    return attended.flatten(1)\n" + tail
    )


def test_the_comments_of_removed_steps_gather_above_the_call(tmp_path):
    before = """
        # similarity

        s = q @ k.mT  # (b, h, i, j)

        # values

        v = v * 2

        # attention

        s = s.softmax(-1)  # (b, h, i, j)

        # aggregate

        return s @ v
    """
    after = """
        # values

        v = v * 2

        # similarity
        # (b, h, i, j)
        # attention
        # (b, h, i, j)
        # aggregate
        return F.scaled_dot_product_attention(q, k, v, scale=1.0).contiguous()
    """
    assert fixed(tmp_path, model_source(before), RULE, "sdpa") == model_source(after)


def test_a_scripted_model_can_still_be_scripted(tmp_path):
    source = "import torch" + BODY.replace("def attend", "@torch.jit.script\ndef attend")
    after = fixed(tmp_path, source, RULE, "fp32-attention")
    assert "autocast" not in after
    assert "q.to(acc_dtype) @ k.mT.to(acc_dtype)" in after


def test_the_fallback_beside_sdpa_is_not_rewritten_to_sdpa(tmp_path):
    fallback = "    if q is None:\n        return F.scaled_dot_product_attention(q, k, v)\n    else:\n"
    source = (
        f"import torch.nn.functional as F\n\n\ndef attend(q, k, v):\n{fallback}"
        f"        return (q @ k.mT).softmax(-1) @ v\n{BODY[BODY.index('def run') :]}"
    )
    [finding] = warnings_in(tmp_path, source, RULE)
    assert "select that one" in finding.message
    assert not offered(finding, "sdpa")


@pytest.mark.skipif(torch.__version__ < (2, 5), reason="SDPA is withheld there, or written with four axes")
def test_interleaved_attentions_do_not_share_new_variables(tmp_path):
    source = textwrap.dedent("""\
        import torch


        def attend(q, k, v, first, second):
            a = q @ k.mT
            b = k @ q.mT
            if first is not None:
                a = a.masked_fill(first, -1e9)
            if second is not None:
                b = b.masked_fill(second, -1e9)
            return a.softmax(-1) @ v + b.softmax(-1) @ v


        def run(q, k, v, first, second):
            return attend(q.half(), k.half(), v.half(), first, second)
    """)
    (tmp_path / "model.py").write_text(source)
    result = fix_paths(linter_for(tmp_path), [tmp_path], unsafe=True, write=True)
    after = (tmp_path / "model.py").read_text()
    assert not result.remaining.findings
    assert after.count("scaled_dot_product_attention") == 2
    torch.manual_seed(0)
    inputs = [*torch.randn(3, 4, 4), torch.ones(4, 4).triu().bool(), torch.ones(4, 4).tril().bool()]
    assert torch.allclose(execute(after)["attend"](*inputs), execute(source)["attend"](*inputs), atol=1e-6)


def test_a_product_in_another_file_is_found_there_and_fixed_at_its_call(tmp_path):
    (tmp_path / "ops.py").write_text("def similarity(a, b):\n    return a @ b.mT\n")
    source = "import torch\nfrom ops import similarity" + BODY.replace("q @ k.mT", "similarity(q, k)")
    [finding] = warnings_in(tmp_path, source, RULE)
    assert (finding.path, finding.line) == (str(tmp_path / "ops.py"), 2)
    assert "similarity(q.to(acc_dtype), k.to(acc_dtype))" in fixed(tmp_path, source, RULE, "fp32-attention")


def test_layers_of_a_base_class_in_another_file_are_known(tmp_path):
    (tmp_path / "base.py").write_text(
        "from torch import nn\n\n\nclass Base(nn.Module):\n    def __init__(self):\n        super().__init__()\n"
        "        self.pick = nn.Softmax(dim=-1)\n"
    )
    source = (
        "import torch\nfrom base import Base\n\n\nclass Child(Base):\n    def forward(self, x):\n"
        "        return self.pick(x @ x.mT) @ x\n\n\nChild()(torch.ones(2, 2).half())\n"
    )
    assert "self.pick(scores).type_as(x) @ x" in fixed(tmp_path, source, RULE, "fp32-attention")


@pytest.mark.skipif(torch.__version__ < (2, 5), reason="SDPA is withheld there, or written with four axes")
def test_attention_spread_over_notebook_cells(tmp_path):
    cells = ["%matplotlib inline\nimport torch\nx = torch.ones(2, 4).half()", "s = x @ x.mT", "out = s.softmax(-1) @ x"]
    path = tmp_path / "try.ipynb"
    path.write_text(json.dumps({"cells": [{"cell_type": "code", "source": cell} for cell in cells]}))
    assert fix_paths(linter_for(tmp_path), [path], unsafe=True, write=True).fixed == 1
    first, second, third = (cell["source"] for cell in json.loads(path.read_text())["cells"])
    assert (first, second) == (cells[0], "")
    assert third.startswith("out = torch.nn.functional.scaled_dot_product_attention(x, x, x, scale=1.0)")


@pytest.mark.parametrize(
    "cell", ["%time s = x @ x.mT\np = s.softmax(-1)", "s = x @ x.mT\n!nvidia-smi\np = s.softmax(-1)"]
)
def test_notebook_magics_are_never_lost(tmp_path, cell):
    path = tmp_path / "try.ipynb"
    code = f"import torch\nx = torch.ones(2, 4).half()\n{cell}\nout = p @ x"
    path.write_text(json.dumps({"cells": [{"cell_type": "code", "source": code}]}))
    fix_paths(linter_for(tmp_path), [path], unsafe=True, write=True)
    after = path.read_text()
    assert "bfloat16" in after or "autocast" in after
    assert "%time s = " in after or "!nvidia-smi" in after


def test_a_long_chain_of_sums_is_read_quickly(tmp_path):
    source = "import torch" + BODY.replace("    scores = ", "    q = q + q\n" * 200 + "    scores = ")
    assert offered(warnings_in(tmp_path, source, RULE)[0], "sdpa")


@pytest.mark.parametrize(
    "body", ["pass; \\\ns = x @ x.mT\n    return s.softmax(-1) @ x", "pass; \\\nreturn (x @ x.mT).softmax(-1) @ x"]
)
def test_a_statement_that_a_backslash_joins_to_another_is_not_moved(tmp_path, body):
    [finding] = warnings_in(tmp_path, f"import torch\ndef f(x):\n    {body}\nf(torch.ones(2, 2).half())\n", RULE)
    assert [fix.id for fix in finding.fixes] == ["bf16"]
