"""An edited file is parsed in part, and must give the very tree that parsing all of it does."""

import ast
import random
from pathlib import Path

import pytest

from firstfault_engine.analysis.module import Module
from firstfault_engine.analysis.reparsing import reparsed
from firstfault_engine.errors import InputError

SOURCE = '''\
import os; x = 1
@first
@second(1)
def f(a, *, b="é"):
    """Two
    lines"""
    return f"{a!r:{b}}"

@(
    wrapped)
class A(B, key=1):
    def m(self): pass
if x:
    y = 2
async def g():
    try: pass
    except E as e: pass
# the end
class C: z = [
    1]
'''
PIECES = [
    "\n",
    "\r",
    "\r\n",
    " ",
    "    ",
    "\f",
    "#",
    "\\",
    '"""',
    "(",
    ")",
    ";",
    "@d\n",
    "x",
    "else: 1\n",
    "def h(): 1\n",
]


def tree_or_error(make, *arguments):
    try:
        return make(*arguments)
    except InputError as error:
        return str(error)


def dump(module):
    """The tree, and what the index says of it."""
    if isinstance(module, str):
        return module
    number = {node: count for count, node in enumerate(ast.walk(module.tree))}
    kinds = ast.FunctionDef, ast.Name, ast.arguments
    indexed = [(number[node], number[module.parent(node)]) for kind in kinds for node in module.nodes(kind)]
    return ast.dump(module.tree, include_attributes=True), indexed


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_random_edits_give_the_tree_of_a_whole_parse(line_end):
    chance, path = random.Random(0), Path("a.py")
    for _ in range(60):
        module = Module(path, SOURCE.replace("\n", line_end))
        for _ in range(12):
            start = chance.choice([chance.randrange(len(module.text)), *chance.sample(module.line_starts, 1)])
            text = module.text[:start] + chance.choice(PIECES) + module.text[start + chance.choice([0, 0, 1, 9]) :]
            edited = tree_or_error(reparsed, module, text)
            assert dump(edited) == dump(tree_or_error(Module, path, text)), (module.text, text)
            module = module if isinstance(edited, str) else edited


def test_definitions_away_from_the_edit_are_not_parsed_again():
    old = Module(Path("a.py"), SOURCE)
    new = reparsed(old, SOURCE.replace("try: pass", "try:\n        pass"))
    assert (new.tree.body[2], new.tree.body[-1]) == (old.tree.body[2], old.tree.body[-1])
    replaced = [top for top in old.tree.body if top not in new.tree.body]
    assert replaced
    assert not any(new.parent(node) for top in replaced for node in ast.walk(top)), "it would keep every version alive"
