"""Conditions as formulas over flags and the rank, and their truth tables."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

MAX_FLAGS = 16  # in one table, which has a bit for each way to set them


@dataclass(frozen=True)
class Flag:
    """A question that the source leaves open, and that gets one answer on all ranks each time that it is asked."""

    text: str
    scope: object = None  # tells apart the variables of two functions


@dataclass(frozen=True)
class FirstRank:
    """True on the first rank, and false on the others."""


@dataclass(frozen=True)
class Not:
    part: "Formula"


@dataclass(frozen=True)
class All:
    parts: tuple["Formula", ...]


Formula = bool | Flag | FirstRank | Not | All
FIRST_RANK = FirstRank()


def negation(formula: Formula) -> Formula:
    return not formula if isinstance(formula, bool) else formula.part if isinstance(formula, Not) else Not(formula)


def all_of(parts: Iterable[Formula]) -> Formula:
    kept: list[Formula] = []
    for part in parts:
        if part is False:
            return False
        if part is not True:
            kept += part.parts if isinstance(part, All) else [part]
    return All(tuple(kept)) if len(kept) > 1 else kept[0] if kept else True


def any_of(parts: Iterable[Formula]) -> Formula:
    return negation(all_of(map(negation, parts)))


def either(test: Formula, then: Formula, otherwise: Formula) -> Formula:
    if then == otherwise:
        return then
    return any_of([all_of([test, then]), all_of([negation(test), otherwise])])


def flags_of(*formulas: Formula) -> list[Flag]:
    return list(dict.fromkeys(leaf for formula in formulas for leaf in _leaves(formula) if isinstance(leaf, Flag)))


def depends_on_rank(formula: Formula) -> bool:
    return FIRST_RANK in _leaves(formula)


def answered(formula: Formula, answer: Callable[[Flag | FirstRank, bool], Formula], helps: bool = True) -> Formula:
    """Returns the formula with each leaf replaced. `answer` also gets the value of the leaf that helps it to hold."""
    if isinstance(formula, Not):
        return negation(answered(formula.part, answer, not helps))
    if isinstance(formula, All):
        return all_of(answered(part, answer, helps) for part in formula.parts)
    return formula if isinstance(formula, bool) else answer(formula, helps)


def on_rank(formula: Formula, is_first: bool) -> Formula:
    return answered(formula, lambda leaf, _: is_first if leaf == FIRST_RANK else leaf)


def can_hold(*formulas: Formula) -> bool:
    """Whether some setting of the flags makes all of these true on one rank. With too many flags, it is taken to."""
    together = _without_lone_flags(all_of(formulas))
    flags = flags_of(together)
    return len(flags) > MAX_FLAGS or _table(together, [FIRST_RANK, *flags]) != 0


def _without_lone_flags(formula: Formula) -> Formula:
    """A flag that is asked only once can be set to suit the formula."""
    leaves = list(_leaves(formula))
    return answered(formula, lambda leaf, helps: helps if leaves.count(leaf) == 1 else leaf)


def _table(formula: Formula, leaves: Sequence[Formula]) -> int:
    everywhere = (1 << (1 << len(leaves))) - 1
    if isinstance(formula, bool):
        return everywhere * formula
    if isinstance(formula, Not):
        return everywhere ^ _table(formula.part, leaves)
    if isinstance(formula, All):
        for part in formula.parts:
            everywhere &= _table(part, leaves)
        return everywhere
    run = 1 << leaves.index(formula)
    column, width = (1 << run) - 1, 2 * run
    while width < 1 << len(leaves):
        column, width = column | column << width, 2 * width
    return column


def _leaves(formula: Formula) -> Iterator[Flag | FirstRank]:
    if isinstance(formula, Not):
        yield from _leaves(formula.part)
    elif isinstance(formula, All):
        for part in formula.parts:
            yield from _leaves(part)
    elif not isinstance(formula, bool):
        yield formula
