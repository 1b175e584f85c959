"""What the name of a metric or a column means."""

import re
from functools import lru_cache

from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.model.series import Role

LOSSES = ("loss", "eval", "part")

_SETTING = lazy_pattern(
    r"(?:^|[^a-z])(?:best|min|minimum|lowest|max|clip|weight|weights|coef|coeff|coefficient|factor|lambda|alpha|beta"
    r"|type|fn|func|window|threshold|every|interval|freq|use|count|num|initial|init|target|patience|time|tokens"
    r"|ratio|scaler|scaling|mask|prev|previous|delta|std|var|ms|vs samples)(?![a-z])"
)
_LOSS = lazy_pattern(
    r"(?<![bgf])loss(?!y|less|es(?!/)|om)|(?<![a-z])(?:nll|ppl|perplexity)(?![a-z])"
    r"|^(?:(?:train|val|valid|eval)[_/ ])?(?:mse|bce|xent|cross_entropy|elbo|objective)(?:/train|/val)?$"
)
_OWN_LOSS = lazy_pattern(
    r"(?:(?:losses|loss_metrics|metrics|charts|samples)/"
    r"|(?:train|training|total|lm|local|avg|avr|mean|running|batch|step|reduced|global|tr|ce|main)[ _/.-]?){0,4}"
    r"(?:loss|nll)(?:[_/ ](?:step|iter|batch|train|training|total|avg|value)|\(train\))?"
)
_EVALUATION = lazy_pattern(r"(?:^|[^a-z])(?:val|valid|validation|eval|evaluation|test|dev)(?![a-z])")
_LEARNING_RATE = lazy_pattern(r"(?:^|[/_ ])(?:lr|learning[ _-]rate)(?:$|[/-])")
_MEMORY = lazy_pattern(r"(?<![a-z])(?:(?:gpu|cuda)?mem(?:ory)?|rss|v?ram|alloc(?:ated)?)(?![a-z])")
# A peak never falls, and the others do not say how much is in use.
_OTHER_MEMORY = lazy_pattern(
    r"peak|maxim|free|avail|total|limit|capacity|size|len|buffer|bank|replay|retries|ooms|bandwidth|clock|temp|cache"
)
_REWARD = lazy_pattern(r"reward|_rew_|episod|advantage|policy")
# The groups in order of preference.
_COUNTER = lazy_pattern(
    r"(?:\w+/)?(?:(global[_ ]?step)|((?:train_)?step|update|num_updates|current_steps)"
    r"|(it|iter|iteration|batch|batch_idx)|(_step))"
)


@lru_cache(maxsize=4096)
def role_of(name: str) -> Role | None:
    """Returns what a metric with this lower-case name measures, or None if it is of no use."""
    if _SETTING.search(name) or name.startswith("--"):
        return None
    if name.endswith(("loss scale", "loss_scale", "loss-scale")):
        return "loss_scale"
    if ("grad" in name and "loss" not in name.rpartition("grad")[2]) or "gnorm" in name:
        return "grad_norm" if name.endswith("norm") else None
    if not _LOSS.search(name):
        if _MEMORY.search(name) and not _REWARD.search(name):
            return None if _OTHER_MEMORY.search(name) else "memory"
        return "lr" if _LEARNING_RATE.search(name) else "reward" if _REWARD.search(name) else None
    if "scale" in name or (name.startswith("loss") and "/" in name and re.search(r"kl|frac|variance|acc", name)):
        return None
    if "ppl" in name or "perplexity" in name:
        return "part"
    if is_evaluation(name):
        return "eval"
    return "loss" if _OWN_LOSS.fullmatch(name) else "part"


def is_rounded_rate(name: str, cell: str) -> bool:
    """Whether a table's cell is a learning rate that shows as zero, perhaps only for want of digits."""
    return cell[:2] in ("0.", "0,") and 3 < len(cell) < 12 and not cell[2:].strip("0") and role_of(name) == "lr"


def is_evaluation(name: str) -> bool:
    return _EVALUATION.search(name) is not None


def step_column(names: list[str]) -> str | None:
    """Returns the lower-case name that best counts training steps. W&B's `_step` only counts calls of `log`."""
    ranked = [(found.lastindex, name) for name in names if (found := _COUNTER.fullmatch(name))]
    return min(ranked)[1] if ranked else None


def epoch_column(names: list[str]) -> str | None:
    return next((name for name in names if name.rpartition("/")[2] in ("epoch", "ep")), None)
