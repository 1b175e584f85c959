import pytest

from firstfault_engine.analysis.text_edits import apply_edits
from rewrites.helpers import assert_cures, findings_in, fixed, model_source, run, warnings_in

RULE = "mask-overflow"
LOGITS = "s = self.proj(q)[..., :7]\n"

FILLS = {
    "a tensor in a variable": "low = torch.tensor(-1e9)\nreturn torch.where(holes, s, low).softmax(-1)",
    "masked_fill": "return s.masked_fill(~holes, -1e9).softmax(-1)",
    "by keyword": "return torch.softmax(torch.masked_fill(s, mask=~holes, value=-1e20), -1)",
    "in place": "s.masked_fill_(~holes, NEGATIVE)\nreturn s.softmax(-1)",
    "a power of two": "return s.masked_fill(~holes, -(2**32) + 1).softmax(-1)",
    "the limit of fp32": "return s.masked_fill(~holes, torch.finfo(torch.float32).min).softmax(-1)",
    "the limit of the default dtype": "return s.masked_fill(~holes, torch.finfo().min).softmax(-1)",
    "in a variable": "lowest = -9e15\nreturn s.masked_fill(~holes, lowest).softmax(-1)",
    "on a call": "return self.proj(q)[..., :7].masked_fill(~holes, -1e9).softmax(-1)",
    "where": "return torch.where(holes, s, -1e9).softmax(-1)",
    "where with a tensor": "return torch.where(holes, s, torch.tensor(-1e9)).softmax(-1)",
    "where with ones": "return torch.where(holes, s, -9e15 * torch.ones_like(s)).softmax(-1)",
    "full_like": "return torch.where(holes, s, torch.full_like(s, -1e9)).softmax(-1)",
    "full": "return torch.where(holes, s, torch.full((7,), -1e9, dtype=s.dtype)).softmax(-1)",
    "subtracted": "m = (~holes).to(s.dtype)\nreturn (s * (1 - m) - 1e30 * m).softmax(-1)",
    "indexed": "s[~holes.expand_as(s)] = -1e9\nreturn s.softmax(-1)",
    "scatter": "return s.scatter(-1, s.new_zeros(2, 3, 5, 1, dtype=torch.long), -1e9).softmax(-1)",
    "a named tensor": "low = torch.tensor(-1e9, dtype=s.dtype)\nreturn torch.where(holes, s, low).softmax(-1)",
    "subtracted in place": "m = (~holes).to(s.dtype)\ns = s * (1 - m)\ns -= m * 1e9\nreturn s.softmax(-1)",
    "a parameter's default": (
        "def hide(t, m, fill=-1e30):\n    return t * m + (1 - m) * fill\nreturn hide(s, holes.to(s.dtype)).softmax(-1)"
    ),
    "as text": "return s.masked_fill(~holes, float('-1e20')).softmax(-1)",
    "a whole number": "return s.masked_fill(~holes, -99999).softmax(-1)",
    "new_tensor": "low = s.new_tensor(-1e9)\nreturn torch.where(holes, s, low).softmax(-1)",
    "a tensor that is cast": "return torch.where(holes, s, torch.tensor(-1e9).to(s)).softmax(-1)",
    "a named penalty": "m, big = (~holes).to(s.dtype), 1e12\nreturn (s * (1 - m) - m * big).softmax(-1)",
    "a floor for log(0)": "return (s * holes + holes.to(s.dtype).log().clamp(min=-1e9)).softmax(-1)",
    "before a minimum": "return s.masked_fill(~keep, 1e9).amin(-1)",
}

QUIET = {
    "infinity": "return s.masked_fill(~keep, float('-inf')).masked_fill(~keep, -math.inf).softmax(-1)",
    "small enough": "return s.masked_fill(~keep, -1e4).softmax(-1)",
    "own limit": "return s.masked_fill(~keep, torch.finfo(s.dtype).min).softmax(-1)",
    "upcast": "return s.float().masked_fill(~keep, -1e9).softmax(-1)",
    "fp32 mask": "return torch.zeros(2, 1, 5, 7).masked_fill(~keep, -1e9)",
    "indexes": "return s.argmax(-1, keepdim=True).masked_fill(~keep[..., :1], 10**9)",
    "chosen by dtype": "return s.masked_fill(~keep, -1e4 if s.dtype == torch.float16 else -1e9).softmax(-1)",
    "chosen in a branch": (
        "if s.dtype == torch.float16:\n    low = -1e4\nelse:\n    low = -1e9\nreturn s.masked_fill(~keep, low)"
    ),
}


@pytest.mark.parametrize("name", FILLS)
def test_finfo_keeps_the_meaning(tmp_path, name):
    source = model_source(LOGITS + FILLS[name])
    assert_cures(source, fixed(tmp_path, source, RULE, "finfo-min"), gain=1.0)


@pytest.mark.parametrize("name", FILLS)
def test_what_is_written_for_torchscript_keeps_it_too(tmp_path, name):
    (tmp_path / "export.py").write_text("from torch.jit import script\n")
    source = model_source(LOGITS + FILLS[name])
    after = fixed(tmp_path, source, RULE, "finfo-min")
    assert ("finfo" in after) == ("finfo" in source)
    assert not findings_in(tmp_path, after, RULE, assume_fp16=True)
    assert_cures(source, after, gain=1.0)


def test_a_choice_by_dtype_is_not_warned_of_where_the_dtype_is_unknown(tmp_path):
    (tmp_path / "export.py").write_text("from torch.jit import script\n")
    source = "import torch\nLOW = -1e9\n\ndef hide(x, keep):\n    return x.masked_fill(~keep, LOW)\n"
    [finding] = findings_in(tmp_path, source, RULE)
    assert not findings_in(tmp_path, apply_edits(source, finding.fixes[0].edits), RULE)


def test_an_additive_mask_stays_finite(tmp_path):
    source = model_source(LOGITS + "return (s + (1 - holes.to(s.dtype)) * -1e9).softmax(-1)")
    assert run(source, "halved")[0].isnan().any()
    assert_cures(source, fixed(tmp_path, source, RULE, "finfo-min"), gain=1.0)


@pytest.mark.parametrize(("rule", "fix_id"), [("mask-overflow", "finfo-min"), ("attention-overflow", "fp32-attention")])
@pytest.mark.parametrize("cast", ["to(s.dtype)", "type_as(s)"])
def test_a_mask_in_the_dtype_of_the_scores_gets_no_variable(tmp_path, rule, fix_id, cast):
    scores = "q @ k.mT" if fix_id == "fp32-attention" else "q[..., :7]"
    before = model_source(f"s = {scores}\ns = s + (1.0 - holes.{cast}) * -1e9\nreturn s.softmax(-1) @ v", ["halved"])
    after = fixed(tmp_path, before, rule, fix_id)
    assert f"s = s + (1.0 - holes.{cast}) * " in after
    assert all(output.isfinite().all() for output in run(after, "halved"))


def test_two_fills_keep_their_order_in_fp32(tmp_path):
    source = model_source(LOGITS + "s = torch.where(keep, s, -1e30)\nreturn s.masked_fill(keep, -1e9).softmax(-1)")
    assert run(fixed(tmp_path, source, RULE, "finfo-min"))[0].equal(run(source)[0])


def test_a_fill_in_a_tensor_of_another_dtype_stays_finite(tmp_path):
    source = model_source(LOGITS + "return s.masked_fill(~holes, torch.tensor(-1e9).bfloat16()).softmax(-1)")
    assert run(fixed(tmp_path, source, RULE, "finfo-min"))[0].equal(run(source)[0])


@pytest.mark.parametrize(("other", "is_offered"), [("keep.long()", False), ("s + 1", True)])
def test_finfo_is_withheld_in_a_helper_that_also_masks_integers(tmp_path, other, is_offered):
    helper = "def hide(t, m):\n    return t.masked_fill(m, -1e6)\n---\n"
    [finding] = warnings_in(tmp_path, model_source(f"{helper}{LOGITS}return hide(s, keep), hide({other}, keep)"), RULE)
    assert bool(finding.fixes) is is_offered


@pytest.mark.parametrize(
    ("made", "found"), [("given[:, None]", ("hint", False)), ("given[:, None].to(x.dtype)", ("warning", True))]
)
def test_a_mask_that_is_passed_in_may_hold_integers(tmp_path, made, found):
    source = f"import torch\ndef hide(x, given):\n    mask = {made}\n    return mask.masked_fill(mask == 0, -9e15)\n"
    [finding] = findings_in(tmp_path, source, RULE, assume_fp16=True)
    assert (finding.severity, bool(finding.fixes)) == found


@pytest.mark.parametrize(("test", "is_offered"), [("s == NEGATIVE", False), ("s == 0", True)])
def test_a_fill_that_is_later_looked_for_keeps_its_value(tmp_path, test, is_offered):
    source = model_source(f"{LOGITS}s = s.masked_fill(~holes, NEGATIVE)\nreturn {test}")
    [finding] = warnings_in(tmp_path, source, RULE)
    assert bool(finding.fixes) is is_offered


def test_a_fill_that_can_be_seen_keeps_its_fp32_value(tmp_path):
    source = model_source(LOGITS + "return s.masked_fill(~holes, -1e9)")
    after = fixed(tmp_path, source, RULE, "finfo-min")
    assert run(after)[0].min() == -1e9
    assert run(after, "halved")[0].min() == -65504


@pytest.mark.parametrize("value", ["self.low", "self.low.to(s.dtype)"])
def test_a_fill_in_a_buffer_is_bounded_where_it_is_used(tmp_path, value):
    source = model_source(f"{LOGITS}return torch.where(holes, s, {value}).softmax(-1)")
    source = source.replace("self.eps = 1e-6", "self.register_buffer('low', torch.tensor(-1e9))")
    after = fixed(tmp_path, source, RULE, "finfo-min")
    assert_cures(source, after, gain=1.0)
    assert "torch.tensor(-1e9))" in after
    assert not warnings_in(tmp_path, source.replace("-1e9", "-1e4"), RULE)


@pytest.mark.parametrize(
    ("made", "fixes"),
    [("xp.zeros(4, dtype=np.float32)[1:] if x is None else x", []), ("x", [[]]), ("x.clone()", [["finfo-min"]])],
)
def test_an_indexed_assignment_may_be_to_a_numpy_array(tmp_path, made, fixes):
    source = f"import numpy as np\nimport torch\n\ndef hide(xp, x):\n    y = {made}\n    y[:2] = -1e9\n    return y\n"
    found = findings_in(tmp_path, source, RULE, assume_fp16=True)
    assert [[fix.id for fix in finding.fixes] for finding in found] == fixes


@pytest.mark.parametrize("name", QUIET)
def test_look_alikes_are_left_alone(tmp_path, name):
    assert not warnings_in(tmp_path, model_source(LOGITS + QUIET[name]), RULE)
