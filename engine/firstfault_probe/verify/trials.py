"""Verifies a fix: it must change nothing at ordinary sizes, and be right where the old code breaks."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor

from firstfault_probe.outcomes import Outcome, measure
from firstfault_probe.record import first_line, number, table
from firstfault_probe.tensors import FP16_MAX, MASK_BELOW, MASK_SHARE_OF_LIMIT, largest_finite
from firstfault_probe.verify.snippets import Setting, Snippet

LENGTH = 8
AXES = (4, 3, 2, 5, 1)
GAINS = (1000.0, 10_000.0, 300.0, 0.0)  # An epsilon matters at zero.
LOGIT_GAINS = (3.0, 8.0)  # With larger ones an exponential breaks the reference in fp32 as well.
SAME_IN_FP32 = 1e-5
RIGHT_IN_FP16 = 1e-2
BROKEN = 0.1
FIRST_WITH_CPU_FP16_AUTOCAST = "2.2.0a0"  # torch compares its version with a string as a version

SDPA = "scaled_dot_product_attention"

VERIFIED, WRONG, NOT_VERIFIED = "verified", "WRONG", "not verified"


class Unverifiable(Exception):
    """Raised, with the reason, for a fix that cannot be tried."""


def verify_findings(findings: list[dict[str, Any]]) -> tuple[list[str], bool]:
    """The report, and whether every finding has a fix that is verified and none that is wrong."""
    lines: list[str] = []
    passed = True
    for finding in findings:
        lines.append(finding["title"])
        verdicts = []
        for fix in finding["fixes"]:
            try:
                verdict, reason, figures = _verify(fix["proof"])
            except Unverifiable as why:
                verdict, reason, figures = NOT_VERIFIED, str(why), []
            verdicts.append(verdict)
            lines += [f"  {fix['title']}", *(f"    {line}" for line in [*figures, f"{verdict}: {reason}"])]
        if not verdicts:
            lines.append(f"  {NOT_VERIFIED}: this finding has no fix")
            lines += (f"    {reason}" for reason in finding["withheld"])
        passed &= VERIFIED in verdicts and WRONG not in verdicts
    return lines, passed


def _verify(proof: dict[str, Any] | None) -> tuple[str, str, list[str]]:
    if proof is None:
        raise Unverifiable("it cannot be run apart from the program; apply it, and run that under `firstfault probe`")
    before, after = _snippets(proof)
    ordinary = _fitting_setting(before, after)
    same = _try(after, ordinary, torch.float32, before)
    rows = [["inputs", "before", "after"], ["ordinary, fp32", "the reference", str(same)]]
    if same.failure:
        raise Unverifiable(f"the generated inputs do not fit the new code, which {same}")
    if not same.is_within(SAME_IN_FP32):
        return WRONG, "the replacement gives another result in fp32", table(rows)

    def add_row(label: str, setting: Setting, autocast: bool) -> tuple[Outcome, Outcome]:
        old, new = (_try(snippet, setting, torch.float16, before, autocast) for snippet in (before, after))
        rows.append([f"{label}, fp16{' autocast' if autocast else ''}", str(old), str(new)])
        return old, new

    modes = (False, True) if torch.__version__ >= FIRST_WITH_CPU_FP16_AUTOCAST else (False,)
    pairs = [add_row("ordinary", ordinary, autocast=False)]
    if not any(outcome.failure or outcome.is_finite for outcome in pairs[0]):
        return NOT_VERIFIED, "the generated inputs do not suit the code: ordinary ones break both", table(rows)
    if extreme := _breaking_setting(before, after, ordinary, modes):
        label = f"{number(extreme.gain)} times larger" if extreme.gain else "all zero"
        pairs += [add_row(label, extreme, autocast) for autocast in modes]

    # Code that is written for autocast may mix dtypes without it, both before and after.
    pairs = [(old, new) for old, new in pairs if not (old.failure and new.failure and "overflow" not in old.failure)]
    if any(not new.is_within(max(RIGHT_IN_FP16, 2 * old.error if old.is_within(BROKEN) else 0)) for old, new in pairs):
        if SDPA in proof["after"] and cpu_attention_overflows():
            reason = f"{SDPA} itself overflows on this CPU in torch {torch.__version__}; try it on the GPU"
            return NOT_VERIFIED, reason, table(rows)
        return WRONG, "the replacement is not right in fp16", table(rows)
    if all(old.is_within(BROKEN) for old, _ in pairs):
        return NOT_VERIFIED, "the two agree, but no generated input broke the old code", table(rows)
    return VERIFIED, "the same in fp32, and right in fp16 where the old code breaks", table(rows)


def cpu_attention_overflows() -> bool:
    """Whether this build's CPU attention multiplies in fp16, as some older ones do. GPU kernels sum in fp32."""
    large = torch.full((1, 1, LENGTH, LENGTH), GAINS[0], dtype=torch.float16)
    return not torch.nn.functional.scaled_dot_product_attention(large, large, large).isfinite().all()


def _snippets(proof: dict[str, Any]) -> tuple[Snippet, Snippet]:
    if unknown := [text for text, role in proof["inputs"].items() if role == "unknown"]:
        raise Unverifiable(f"cannot build {', '.join(f'`{text}`' for text in unknown)} without running the file")
    try:
        return Snippet(proof, "before"), Snippet(proof, "after")
    except (ImportError, SyntaxError) as error:
        raise Unverifiable(f"this interpreter cannot load the code: {first_line(error)}") from error


def _fitting_setting(before: Snippet, after: Snippet) -> Setting:
    """The first shapes that both versions run on, or else that the old one does."""
    ranks = sorted(AXES, key=lambda axes: axes != before.axes)
    settings = [Setting(axes, LENGTH, mask_axes=mask_axes) for mask_axes in (None, 2, 3, 1) for axes in ranks]
    outcomes = {setting: _try(before, setting, torch.float32, before) for setting in settings}
    fitting = [setting for setting, outcome in outcomes.items() if outcome.is_finite]
    if not fitting:
        raise Unverifiable(f"no generated input fits the old code, which gives: {outcomes[settings[0]]}")
    return next((setting for setting in fitting if not _try(after, setting, torch.float32, before).failure), fitting[0])


def _breaking_setting(before: Snippet, after: Snippet, ordinary: Setting, modes: tuple[bool, ...]) -> Setting | None:
    limit = _limit_of_result(after, ordinary, modes)
    for gain in LOGIT_GAINS if before.takes_logits else GAINS:
        setting = ordinary._replace(gain=gain)
        with contextlib.suppress(RuntimeError):
            reference = _without_masks(before.run(setting, torch.float32))
            # No fix can be right where the true result is itself beyond the dtype that it is returned in.
            fits = all(not tensor.isnan().any() and largest_finite(tensor) < limit for tensor in reference)
            outcomes = [_try(before, setting, torch.float16, before, autocast) for autocast in modes]
            if fits and any(not outcome.failure and not outcome.is_within(BROKEN) for outcome in outcomes):
                return setting
    return None


def _limit_of_result(snippet: Snippet, setting: Setting, modes: tuple[bool, ...]) -> float:
    try:
        results = [tensor for autocast in modes for tensor in snippet.run(setting, torch.float16, autocast)]
    except Exception:
        return FP16_MAX  # The trials report the failure.
    return min((torch.finfo(tensor.dtype).max for tensor in results), default=FP16_MAX)


def _try(snippet: Snippet, setting: Setting, dtype: torch.dtype, before: Snippet, autocast: bool = False) -> Outcome:
    """The snippet's result against the old code's in fp32."""
    try:
        reference = before.run(setting, torch.float32)
        if not reference:
            return Outcome(failure="no tensor as its result")
        return measure(_without_masks(snippet.run(setting, dtype, autocast), reference), _without_masks(reference))
    except Exception as error:
        if "not implemented for 'Half'" in str(error):
            raise Unverifiable(f"torch {torch.__version__} cannot run this in fp16 on a CPU") from error
        return Outcome(failure=first_line(error))


def _without_masks(tensors: list[Tensor], references: list[Tensor] | None = None) -> list[Tensor]:
    """The tensors with infinity wherever the reference holds a mask, since -1e9, finfo.min and -inf mask alike."""
    results = []
    for tensor, reference in zip(tensors, references or tensors):
        values = tensor.double()
        if tensor.shape == reference.shape:
            is_mask = (reference.abs() >= -MASK_BELOW) & (values.abs() >= FP16_MAX * MASK_SHARE_OF_LIMIT)
            values = torch.where(is_mask, values.sign() * torch.inf, values)
        results.append(values)
    return results
