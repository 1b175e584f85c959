"""Expands a grammar, which maps each symbol to the texts that may stand for it.

In a text, `$name` is chosen anew each time, and `$Name` once for the whole program. `$name?` is left out half of the
time, and `$name*` comes up to three times, a line each. `{{a|b}}` is a choice in place. A line that starts with a tag,
such as `@init`, belongs to another part of the file, and `section` collects those.
"""

import random
import re
import textwrap

_SYMBOL = re.compile(r"\$(\w+)([?*](?=$))?|\{\{(.*?)\}\}(?!\})")
_MARGIN = re.compile(r" *(?:@(?:init|top) +)?")


class Expander:
    def __init__(self, grammar, seed):
        self.grammar = grammar
        self.random = random.Random(seed)
        self.chosen = {}

    def __call__(self, text):
        lines = []
        for line in textwrap.dedent(text).strip("\n").split("\n"):
            margin = _MARGIN.match(line)[0]
            expanded = _SYMBOL.sub(self._replacement, line[len(margin) :])
            if expanded or not line:
                lines += [part if _is_tagged(part) else (margin + part) for part in expanded.split("\n")]
        return "\n".join(lines)

    def _replacement(self, match):
        name, repeat, options = match.groups()
        if name is None:
            return self(self.random.choice(options.split("|")))
        if name[0].isupper():
            if name not in self.chosen:
                self.chosen[name] = self(self.random.choice(self.grammar[name]))
            return self.chosen[name]
        count = self.random.choice({None: [1], "?": [0, 1], "*": [0, 1, 1, 1, 2, 3]}[repeat])
        return "\n".join(self(text) for text in self.random.sample(self.grammar[name], count))


def section(text, tag=None):
    """The lines with this tag, or those with none."""
    lines = text.split("\n")
    if tag is None:
        return "\n".join(line for line in lines if not _is_tagged(line))
    return "\n".join(line[len(tag) + 1 :] for line in lines if line.startswith(tag))


def _is_tagged(line):
    return line.startswith(("@init ", "@top "))
