"""A checkpoint that is loaded with `strict=False` matches more than next to nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from firstfault_probe.crash.frames import Site
from firstfault_probe.identity import ById
from firstfault_probe.training import search, source
from firstfault_probe.training.loop import Loop, Observer, users_line
from firstfault_probe.training.taps import tap

CHECK = "checkpoint-not-loaded"
NEXT_TO_NOTHING = 0.1  # of the file's tensors, and of the model's


class Loading(Observer):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        # For each module: the line that failed to load it if any did, and how many tensors would make up for that.
        self._loads: ById[tuple[Site | None, int]] = ById()
        loop.on_stop(tap(nn.Module, "load_state_dict", returned=self._on_load))

    def _on_load(
        self, result: Any, module: nn.Module, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any
    ) -> None:
        missing, unexpected = result
        matched = max(len(state_dict) - len(unexpected), 0)
        for other, (site, needed) in self._loads.items():
            if site and matched >= needed and (_holds(other, module) or _holds(module, other)):
                self.findings.withdraw(CHECK, site, "A later call loaded the model.")
                self._loads[other] = None, 0
        failed_at, needed = self._loads.get(module) or (None, 0)
        was_loaded = module in self._loads and not failed_at
        remedy, gain = _remedy(state_dict, set(missing), unexpected)
        is_misnamed = gain > matched and 2 * gain >= min(len(unexpected), len(missing))
        is_foreign = bool(missing) and matched <= NEXT_TO_NOTHING * min(len(state_dict), matched + len(missing))
        # A library may offer one file to several models, or each shard of it to a part of one.
        if site := users_line() if is_misnamed or (is_foreign and not was_loaded and _is_users_call()) else None:
            failed_at, needed = site, max(gain // 2, matched + 1)
            self.findings.tell(
                CHECK,
                f"`load_state_dict` loaded {matched} of the {matched + len(missing)} tensors of "
                f"{type(module).__name__}. It looked for `{missing[0]}`, and "
                + (f"the file has `{unexpected[0]}`." if unexpected else "was given an empty dictionary."),
                origin=site,
                is_certain=is_misnamed and not matched,
                **(remedy if is_misnamed else {}),
            )
        self._loads[module] = failed_at, needed


def _holds(whole: nn.Module, part: nn.Module) -> bool:
    return any(each is part for each in whole.modules())


def _is_users_call() -> bool:
    statement = source.statement_at(users_line())
    return bool(statement and search.matching([statement], search.calls("load_state_dict")))


def _remedy(state: Mapping[str, Any], missing: set[str], unexpected: list[str]) -> tuple[dict[str, Any], int]:
    """The one change of the file's keys by which most of the missing tensors would be found, and how many."""
    gains: Counter[tuple[str, str]] = Counter()
    spare = set(unexpected)
    for key in unexpected if missing else ():
        value = state.get(key)
        if isinstance(value, Mapping):
            inner = {name for name, each in value.items() if isinstance(each, Tensor) and isinstance(name, str)}
            gains["nested_key", key] = sum(name in missing or any(_prefixes(name, missing)) for name in inner)
        else:
            gains.update(("extra_prefix", prefix) for prefix in _prefixes(key, missing))
    gains.update(("missing_prefix", prefix) for key in missing for prefix in _prefixes(key, spare))
    return next((({kind: text}, gain) for (kind, text), gain in gains.most_common(1)), ({}, 0))


def _prefixes(key: str, others: set[str]) -> list[str]:
    """The starts of a key without which it is one of the others."""
    return [key[: at + 1] for at, letter in enumerate(key) if letter == "." and key[at + 1 :] in others]
