"""Flan-T5, which was trained in bf16 and outgrows fp16."""

import copy
import os

import pytest
import torch
import transformers

from firstfault_probe import probe
from probe.helpers import fault_of

NAME = "google/flan-t5-small"


@pytest.fixture(scope="module")
def pretrained():
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
        model = transformers.T5ForConditionalGeneration.from_pretrained(NAME, attn_implementation="eager")
    except OSError as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(f"{NAME} could not be downloaded from Hugging Face: {error}")
    texts = ["translate English to German: The house is wonderful.", "Hello"]
    return model.eval(), tokenizer(texts, text_target=["Das Haus.", "Hallo"], padding=True, return_tensors="pt")


@torch.no_grad()
def test_the_headroom_table_agrees_with_plain_hooks(pretrained, capsys):
    model, batch = pretrained
    batch = {**batch, "use_cache": False}  # transformers 4 returns the cache as nested tuples
    with probe(headroom=True) as session:
        model(**batch)

    peaks = {}

    def keep_peak(name, output):
        if torch.is_tensor(output):
            peaks[name] = max(peaks.get(name, 0), output[output > -1e30].abs().max().item())
        for value in output.values() if isinstance(output, dict) else output if isinstance(output, tuple) else ():
            keep_peak(name, value)

    modules = model.named_modules()
    hooks = [
        module.register_forward_hook(lambda _, __, out, name=name: keep_peak(name, out)) for name, module in modules
    ]
    model(**batch)
    for hook in hooks:
        hook.remove()

    assert {row.layer.path: row.output for row in session.headroom.rows} == peaks
    worst = max(peaks, key=peaks.get)
    assert peaks[worst] > 65504
    assert f"headroom: not safe in fp16: {worst} (T5LayerFF) reached {peaks[worst]:,.0f}" in capsys.readouterr().err


@pytest.mark.parametrize("autocast", [False, True], ids=["half", "autocast"])
@torch.no_grad()
def test_an_overflow_inside_transformers_gets_a_fix_in_the_caller_that_works(pretrained, autocast, diagnosis):
    original, batch = pretrained
    model = copy.deepcopy(original) if autocast else copy.deepcopy(original).half()

    def loss():
        with torch.autocast("cpu", dtype=torch.float16, enabled=autocast):
            return model(**batch).loss.item()

    fault_of(loss)
    cause = diagnosis().cause
    assert cause.location.code == "return model(**batch).loss.item()"
    library = cause.library_location
    assert (library.package, library.version) == ("transformers", transformers.__version__)
    assert "self.wo(" in library.code
    assert "bf16" not in cause.snippet and "bfloat16" not in cause.snippet

    exec(cause.snippet, {"model": model})
    with probe():
        assert loss() == pytest.approx(original(**batch).loss.item(), rel=0.01)
    assert autocast or model.encoder.block[7].layer[0].SelfAttention.q.weight.dtype is torch.float16
