"""Tells a script from a module that only defines things."""

import ast
from itertools import takewhile
from pathlib import Path

from firstfault.api.session import Session

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def does_work_when_run(session: Session, file: Path) -> bool:
    """Whether `python FILE` would do some work: under `__main__`, or outside a package after its last definition."""
    module = session.linter_for(file.parent).module_of(file) if file.suffix == ".py" else None
    if module is None:
        return False
    body = module.tree.body
    if any(isinstance(each, ast.ImportFrom) and each.level for each in body):
        return False  # a relative import fails in a file that is run by its path
    if any(isinstance(each, ast.If) and "'__main__'" in ast.unparse(each.test) for each in body):
        return True
    if file.with_name("__init__.py").exists():
        return False
    targets = (target for each in body if isinstance(each, ast.Assign) for target in each.targets)
    variables = {target.id for target in targets if isinstance(target, ast.Name)}
    ending = takewhile(lambda each: not isinstance(each, _DEFINITIONS), reversed(body))
    return any(_does_work(statement, variables) for statement in ending)


def _does_work(statement: ast.stmt, variables: set[str]) -> bool:
    match statement:
        case ast.For() | ast.While() | ast.With() | ast.Expr(value=ast.Call()):
            return True
        case ast.Assign(value=ast.Call(func=ast.Name(id=called))):
            return called in variables  # as in `output = model(x)`
        case ast.If() | ast.Try():
            return any(_does_work(each, variables) for each in statement.body)
    return False
