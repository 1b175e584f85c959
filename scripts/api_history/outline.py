"""Reads the names that one release defines, private ones too: far less than `source.py` reads, and far faster."""

import ast
import re
import warnings
import zipfile
from collections import defaultdict

from firstfault_engine.catalogue.api_history.format import BASE, KEYWORD, METHOD_KEYWORD

Outline = dict[tuple[str, str], set[str]]  # by kind and title: the names, with their marks

_LEFT_OUT = re.compile(
    r"(?:^|/)(?:_?test(?:s|ing)?|benchmarks?|examples?|third_party|_?vendor(?:ed)?|externa?l?s?|onnx|_inductor)/"
    r"|dummy_|_tf_|flax|/convert_|/modular_|_pb2|^torch/(?:_dynamo|ao|fx|_export|_functorch)/\w+[/.](?<!__init__\.)"
)
_ASSIGNED = re.compile(r"""\bself\.(?:(\w+)(?:: [^=\n]+)? = |register_(?:buffer|parameter)\(\s*["'](\w+))""")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def read_outline(archive: zipfile.ZipFile, modules: list[str]) -> Outline:
    outline: Outline = defaultdict(set)
    for path in archive.namelist():
        if path.partition("/")[0] not in modules or not path.endswith((".py", ".pyi")) or _LEFT_OUT.search(path):
            continue
        module = path.rpartition(".")[0].removesuffix("/__init__").replace("/", ".")
        code = archive.read(path).decode("utf-8-sig", "replace")
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                body = ast.parse(code).body
        except SyntaxError:  # a template, or code for another Python
            body = []
        outline["module", module] |= _read_body(body, code.split("\n"), "__init__" in path, outline)
    return dict(outline)


def _read_body(body: list[ast.stmt], lines: list[str], is_package: bool, outline: Outline) -> set[str]:
    """Add a module's classes and functions to the outline, and return the names that it offers."""
    names = set()
    for node in body:
        if isinstance(node, ast.ClassDef):
            outline["class", node.name] |= _members(node, lines)
            names.add(node.name)
        elif isinstance(node, _DEFINITIONS):
            outline["def", node.name] |= {KEYWORD + name for name in _parameters(node)}
            names.add(node.name)
        elif isinstance(node, ast.Import | ast.ImportFrom) and is_package:
            names |= {alias.asname or alias.name.rpartition(".")[2] for alias in node.names}
        elif isinstance(node, ast.If | ast.Try):
            names |= _read_body(node.body + node.orelse, lines, is_package, outline)
        else:
            names |= _targets(node)
    return names


def assigned_to_self(code: str) -> set[str]:
    """The attributes that the code sets, or registers as a module's buffers or parameters."""
    return {first or second for first, second in _ASSIGNED.findall(code)}


def _members(cls: ast.ClassDef, lines: list[str]) -> set[str]:
    members = assigned_to_self("\n".join(lines[cls.lineno : cls.end_lineno]))
    members |= {BASE + ast.unparse(base).partition("[")[0].rpartition(".")[2] for base in cls.bases}
    for node in cls.body:
        if isinstance(node, _DEFINITIONS):
            mark = KEYWORD if node.name in ("__init__", "__new__") else METHOD_KEYWORD
            members |= {node.name, *(mark + name for name in _parameters(node))}
        else:
            members |= _targets(node)
    return {name for name in members if not name.startswith("__") and (name[1:] + "_").isidentifier()}


def _parameters(function: ast.FunctionDef | ast.AsyncFunctionDef) -> set[str]:
    return {each.arg for each in function.args.args + function.args.kwonlyargs} - {"self", "cls"}


def _targets(node: ast.stmt) -> set[str]:
    targets = node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.AnnAssign) else []
    return {target.id for target in targets if isinstance(target, ast.Name)}
