"""Works out the facts that the frameworks' files define, such as `change.*`: advice in the job's own terms."""

import re
import shlex
from collections.abc import Callable, Iterator, Mapping

from firstfault_engine.catalogue.conditions import FACT_NAME, holds
from firstfault_engine.diagnosis.advice.commands import command_facts
from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.model.framework import Frameworks

_SLOT = lazy_pattern(
    rf"\{{\{{(?P<name>{FACT_NAME})(?:!(?P<quoting>shell|python)| (?P<operator>//|[*+=]) (?P<operand>[\w.]+))?"
    r"(?:\|(?P<fallback>[^{}]*))?\}\}"
)
_QUANTITY = lazy_pattern(r"([\d.]+(?:[eE][-+]?\d+)?)([A-Z]*)")
_OPERATORS: dict[str, Callable[[float, float], float]] = {
    "//": lambda old, operand: old // operand,
    "*": lambda old, operand: old * operand,
    "+": lambda old, operand: old + operand,
    "=": lambda _, operand: operand,
}


def advice_facts(facts: Mapping[str, str], frameworks: Frameworks) -> dict[str, str]:
    """Every `change.*` and `command.*` fact that applies. Given a failure's `host` or `job`, they name it."""
    derived = DerivedFacts(facts, frameworks)
    names = (name for name in derived if name.startswith(("change.", "command.")))
    return derived.of_command | {name: text for name in names if (text := derived.get(name))}


class DerivedFacts(Mapping[str, str]):
    """The job's facts, with those that its frameworks define. Iterates over the names of the latter."""

    def __init__(self, facts: Mapping[str, str], frameworks: Frameworks) -> None:
        stack = frameworks.stack_of(facts)
        asked = [
            each
            for each in frameworks
            if each.kind == "base" or each is stack or (f"uses.{each.name}" in facts and each.kind != "server")
        ]
        asked.sort(key=lambda each: each.kind != "server")  # what holds for any other job is about training
        spellers = [each for each in asked[::-1] if each is stack or each.is_application or each.kind == "scheduler"]
        usual = {f"flag.{name}": setting.names[0] for each in spellers for name, setting in each.settings.items()}
        self.of_command = command_facts(facts, frameworks)
        self._given = {**usual, **facts, **_helpers(facts), **self.of_command}
        names = {name for framework in asked for name in framework.facts}
        self._choices = {name: [one for each in asked for one in each.facts.get(name, ())] for name in sorted(names)}

    def __getitem__(self, name: str) -> str:
        if name not in self._choices:
            return self._given[name]
        filled = (self._fill(choice.text) for choice in self._choices[name] if holds(choice.when, self))
        return next((text for text in filled if text is not None), "")

    def __iter__(self) -> Iterator[str]:
        return iter(self._choices)

    def __len__(self) -> int:
        return len(self._choices)

    def _fill(self, template: str) -> str | None:
        """None where a slot has neither fact nor fallback."""
        values = {slot[0]: self._value(slot) or slot["fallback"] for slot in _SLOT.finditer(template)}
        return None if None in values.values() else _SLOT.sub(lambda slot: values[slot[0]], template)

    def _value(self, slot: re.Match[str]) -> str | None:
        value = self.get(slot["name"])
        if value and slot["quoting"]:
            return repr(value) if slot["quoting"] == "python" else shlex.quote(re.sub("^-", "./-", value))
        if not (value and slot["operator"]):
            return value
        old, flag = _QUANTITY.fullmatch(value), self.get(slot["name"].replace("setting.", "flag."))
        if not (old and flag):
            return None
        new = _OPERATORS[slot["operator"]](float(old[1]), float(self.get(slot["operand"], slot["operand"])))
        return f"{flag} {value} → {int(new) if new == int(new) else format(new, '.3g')}{old[2]}"


def _helpers(facts: Mapping[str, str]) -> dict[str, str]:
    """The facts that conditions and slots cannot work out."""
    # An odd batch is divided by another of its factors, so that the effective batch stays exactly as it was.
    batch = int(facts.get("setting.micro_batch", 2))
    host = facts.get("node") or facts.get("host", "")
    node = re.fullmatch(r"([A-Za-z][\w,\[\]-]*)(?:\..*)?", host)  # as schedulers list it
    return {
        "batch_factor": str(next((factor for factor in (2, 3, 5, 7) if batch % factor == 0), 2)),
        "bf16_option": _bf16_option(facts.get("flag.precision", ""), facts.get("setting.precision", "")),
        "faulty_host": host,
        "faulty_node": node[1] if node else "",
        "job_number": job if (job := facts.get("job", "")).isdigit() else "",
    }


def _bf16_option(spelling: str, value: str) -> str:
    """The change that turns the option which chose fp16 to bf16, if it has such a form."""
    if spelling.startswith("--") and spelling.endswith("fp16"):
        return f"{spelling} → {spelling.replace('fp16', 'bf16')}"
    if named := re.search(r"fp16|float16|half|^16", value):
        return f"{spelling} {value} → {value.replace(named[0], 'bf16' if named[0] in ('fp16', '16') else 'bfloat16')}"
    return ""
