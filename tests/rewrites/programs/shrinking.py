"""Makes a failing project smaller, for whoever has to read it."""

import ast
import re


def kind_of(fault):
    """The fault without its numbers and names, so that like faults can be counted together."""
    problem = re.sub(r"^.*? raises | in \S+:\S+$|\S+(?= is off by)|(?<= is off by).*", "", fault.problem)
    return fault.fix, re.sub(r"(?<![a-z\d])\d+", "N", problem)[:70]


def shrunk(checker, project, fault):
    """The project without every statement that this kind of fault does not need, and the fault as it is then."""

    def same_fault(candidate):
        return next((each for each in checker.faults_of(candidate) if kind_of(each) == kind_of(fault)), None)

    for run in project.runs:
        files = {name: text for name, text in project.files.items() if name != run.script or name == "main.py"}
        candidate = project._replace(files=files, runs=[other for other in project.runs if other != run])
        if found := same_fault(candidate):
            project, fault = candidate, found
    for name in [name for name in reversed(project.files) if name.endswith(".py")]:
        limit = len(project.files[name])
        while spans := [span for span in _spans(project.files[name]) if span[0] < limit]:
            limit, end = max(spans)
            lines = project.files[name].splitlines(True)
            text = "".join(lines[:limit] + lines[end:])
            candidate = project._replace(files=project.files | {name: text})
            if _parses(text) and (found := same_fault(candidate)):
                project, fault = candidate, found
    return project, fault


def _spans(text):
    return [(node.lineno - 1, node.end_lineno) for node in ast.walk(ast.parse(text)) if isinstance(node, ast.stmt)]


def _parses(text):
    try:
        ast.parse(text)
    except SyntaxError:
        return False
    return True
