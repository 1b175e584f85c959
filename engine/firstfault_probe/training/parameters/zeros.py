"""Checks that weights which start at zero can leave it."""

from __future__ import annotations

import ast
import re

from firstfault_probe.crash.construction import built_sites
from firstfault_probe.crash.frames import Site, running_sites
from firstfault_probe.training import search, source
from firstfault_probe.training.loop import Loop
from firstfault_probe.training.parameters.evidence import Step, Strikes

STRIKES = 6

_ZEROING = re.compile(r"zeros_\(|\.zero_\(|(constant_\(.*, |fill_\()0(\.0)?\)|Parameter\(torch\.zeros")


class Zeros:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._strikes = Strikes()

    def judge(self, step: Step) -> None:
        """Half of LoRA's matrices start at zero, and get gradients through the other half."""
        matrices = [each for each in step.held if each.dim() > 1 and ("after", id(each)) in step.values]
        zeros = [each for each in matrices if not any(step.values["after", id(each)])]
        is_dead = 2 * len(zeros) > len(matrices) > 1 and all(id(each) in step.is_zero for each in matrices)
        if self._strikes.count(step.optimizer, is_dead) == STRIKES:
            owners = step.atlas.owners(zeros)
            summary = "The weight matrices are all zeros, so each passes no gradient to the others and none can learn."
            origin = _zeroing([*running_sites(), *(site for each in owners for site in built_sites(each))])
            self._loop.findings.tell(
                "weights-start-at-zero", summary, origin=origin, at=step.site, step=self._loop.step, is_certain=True
            )


def _zeroing(near: list[Site]) -> Site | None:
    """The line in these files that sets weights to zero, if there is only one."""
    statements = (each for path in {code.co_filename for code, _ in near} for each in source.file_statements(path))
    plain = (each for each in statements if isinstance(each.node, (ast.Expr, ast.Assign)))
    zeroing = (each for each in plain if _ZEROING.search(each.text))
    return search.only([each.site for each in zeroing if not source.words_in(each.text) & {"bias", "grad"}])
