"""Reads what one source file defines, with griffe. Nothing is imported."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import griffe
from api_history.outline import assigned_to_self

from firstfault_engine.catalogue.api_history.format import ANY_KEYWORD, INHERITED, INSTANCE, POSITIONS, REQUIRED

_POPPED = re.compile(r"""kwargs\.(?:pop|get)\(\s*["'](\w+)["']""")
_CALLED = re.compile(r"\b(\w+)\(")
_EXPORTS = re.compile(r"^__all__ = \[([^\]]*)\]", re.MULTILINE)
_KIND = griffe.ParameterKind


@dataclass
class Function:
    parameters: set[str]  # with the marks of the table
    decorators: list[str] = field(default_factory=list)


@dataclass
class Class:
    members: set[str]
    bases: list[str]  # dotted paths


@dataclass
class Source:
    defined: set[str] = field(default_factory=set)
    imported: dict[str, str] = field(default_factory=dict)  # the dotted path of each name
    wildcards: list[str] = field(default_factory=list)
    exports: set[str] | None = None
    classes: dict[str, Class] = field(default_factory=dict)
    functions: dict[str, Function] = field(default_factory=dict)  # methods too, as `Class.method`
    aliases: dict[str, str] = field(default_factory=dict)  # `Old = New`
    absorbed: dict[str, set[str]] = field(default_factory=dict)  # the keywords that a decorator takes for itself
    replacements: list[tuple[str, str]] = field(default_factory=list)


def read_exports(code: str) -> Source:
    """Return only the names in a file's `__all__`, which needs no parsing."""
    found = _EXPORTS.search(code)
    names = set(re.findall(r"\w+", found[1])) if found else set()
    return Source(defined=names, exports=names)


def read_source(path: Path, code: str) -> Source:
    """Return all that a file defines. `path` is relative to the root of its wheel."""
    module, lines = _visit(path, code), code.split("\n")
    source = Source(exports={str(name) for name in module.exports} if module.exports else None)
    bodies = {}
    for name, member in module.members.items():
        if isinstance(member, griffe.Alias):
            # A package's imports for type checkers spell out what it loads lazily.
            if member.runtime or path.stem == "__init__":
                if name.endswith("*"):
                    source.wildcards.append(member.target_path.removesuffix(".*"))
                else:
                    source.imported[name] = member.target_path
            continue
        source.defined.add(name)
        if isinstance(member, griffe.Class):
            _read_class(member, lines, source)
        elif isinstance(member, griffe.Function):
            source.functions[name] = _read_function(member, lines)
            bodies[name] = _body(member, lines)
        elif isinstance(member, griffe.Attribute) and isinstance(member.value, griffe.ExprName):
            source.aliases[name] = member.value.name
    source.defined |= module.overloads.keys()
    for name, body in bodies.items():
        if "@wraps" in body or ".wraps(" in body:
            helpers = (bodies.get(called, "") for called in set(_CALLED.findall(body)))
            source.absorbed[name] = set(_POPPED.findall(body + "".join(helpers)))
    return source


def _visit(path: Path, code: str) -> griffe.Module:
    *packages, name = path.parent.parts if path.stem == "__init__" else path.with_suffix("").parts
    parent = None
    for depth, package in enumerate(packages, 1):
        parent = griffe.Module(package, filepath=Path(*packages[:depth], "__init__.py"), parent=parent)
    return griffe.visit(name, path, code, parent=parent, extensions=griffe.Extensions())


def _read_class(cls: griffe.Class, lines: list[str], source: Source) -> None:
    assigned = assigned_to_self(_body(cls, lines))
    members, fields = set(cls.overloads), set()
    for name, member in cls.members.items():
        if isinstance(member, griffe.Function):
            source.functions[f"{cls.name}.{name}"] = _read_function(member, lines)
        elif isinstance(member, griffe.Attribute) and "property" not in member.labels:
            if member.annotation is not None:
                fields.add(name)
            if "class-attribute" not in member.labels:
                assigned.add(name)
                continue
        members.add(name)
    if "__init__" not in members:
        is_dataclass = any("dataclass" in decorator.callable_path for decorator in cls.decorators)
        source.functions[f"{cls.name}.__init__"] = Function({INHERITED, *(fields if is_dataclass else ())})
    bases = [base.canonical_path for base in cls.bases if isinstance(base, griffe.Expr)]
    source.classes[cls.name] = Class(members | {INSTANCE + name for name in assigned - members}, bases)


def _read_function(function: griffe.Function, lines: list[str]) -> Function:
    parameters, positions = set(), 0
    for parameter in function.parameters:
        if parameter.kind is _KIND.var_keyword:
            parameters |= {ANY_KEYWORD, *_POPPED.findall(_body(function, lines))}
        elif parameter.kind is not _KIND.var_positional:
            parameters.add(parameter.name)
            if parameter.required:
                parameters.add(REQUIRED + parameter.name)
            if parameter.kind is not _KIND.keyword_only:
                positions += 1
                parameters.add(f"{POSITIONS}{positions}")
    for decorator in function.decorators:
        if "deprecate" in decorator.callable_path:  # it still takes the keywords that it names
            parameters.update(re.findall(r"(?:\(|old_name=)'(\w+)'", str(decorator.value)))
    return Function(parameters, [decorator.callable_path.rpartition(".")[2] for decorator in function.decorators])


def _body(definition: griffe.Object, lines: list[str]) -> str:
    return "\n".join(lines[(definition.lineno or 1) - 1 : definition.endlineno])
