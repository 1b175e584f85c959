"""Chooses the project's own code that a model out of view may be, and where to start following it.

A run that loses sight of its model in 16 bits notes that (`stubs/unseen.py`). Any model of the project may then be the
one, with its parts, losses and helpers, unless it is dead code, lies beside the project or is seen by that run.
"""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from firstfault_engine.analysis.discovery import holds_training_script
from firstfault_engine.analysis.flow.core.recording import EntryPoint, Recording, UnseenModel
from firstfault_engine.analysis.flow.entry_points import callers_of
from firstfault_engine.analysis.flow.interpreter import Start
from firstfault_engine.analysis.flow.parameters import is_foreign
from firstfault_engine.analysis.flow.usage import Definition, Usage, top_definition
from firstfault_engine.analysis.layout import is_demonstration, is_test, side_folder
from firstfault_engine.analysis.module import FunctionNode, Module, last_name
from firstfault_engine.analysis.workspace import Workspace

MAX_MODEL_FILES = 100  # of a library whose trainer, or an example, is all that is known to run them
_MAX_USERS = 2  # followed to see what they hand to a layer or helper
_MAX_HELPER_DEPTH = 3

_RUN_BY_OTHERS = ("forward", "__call__", "training_step", "validation_step")
_SETS_UP = re.compile(r"^_*(?:init|reset|load|save|build|from_|convert|fuse|configure|register)")
_COMPUTES = re.compile(r"forward|generate|predict|infer|[ed][ne]code|sample|extract|detect|_step$|loss|^_")
_LOSS = re.compile(r"(?i)loss|criterion")
_EVALUATES = re.compile(r"no_grad|inference_mode|set_grad_enabled|\.eval\(|\.train\([^)]")
_UNPICKLES = re.compile(r"(?:model|net) = torch\.load\(")
_MAIN = "if __name__ =="


class Candidates:
    """Answers for the functions of one file."""

    def __init__(self, workspace: Workspace, runs: dict[EntryPoint, Recording], module: Module, usage: Usage) -> None:
        self._usage = usage
        self._workspace = workspace
        self._runs = runs
        self._module = module
        self._in_reach: dict[EntryPoint, bool] = {}
        self._plans: dict[FunctionNode, list[tuple[UnseenModel, list[list[Start]]]]] = {}

    @property
    def are_possible(self) -> bool:
        """Whether this file may belong to a model out of view at all."""
        return any(self._is_in_reach(entry, recording) for entry, recording in self._runs.items())

    def plans(self, function: FunctionNode) -> list[tuple[UnseenModel, list[list[Start]]]]:
        """Returns each model out of view that may run a function, with the groups of starts to try in turn."""
        if function not in self._plans:
            models = self._unseen_models(function)
            groups = self._starts(function) if models else []
            self._plans[function] = [(model, groups) for model in models if groups]
        return self._plans[function]

    def _unseen_models(self, function: FunctionNode) -> list[UnseenModel]:
        """Returns one model for each dtype and each way of applying it, and of those one that is trained."""
        here = EntryPoint(self._module.path, function.lineno)
        found = [
            model._replace(is_trained=model.is_trained and self._trains(model, recording))
            for entry, recording in self._runs.items()
            if here not in recording.reached and self._is_in_reach(entry, recording)
            for model in recording.unseen_models.values()
        ]
        owner = self._module.class_of(function)
        folders = self._module.path.relative_to(self._workspace.project).parts if found else ()
        is_loss = any(map(_LOSS.search, (owner.name if owner else "", function.name, *folders)))
        chosen: dict[tuple[str, bool], UnseenModel] = {}
        for model in sorted(found, key=lambda model: not model.is_trained):
            if model.is_trained or not is_loss:
                chosen.setdefault((model.dtype, model.is_autocast), model)
        evaluated = {(model.dtype, model.is_autocast) for model in found if not self._is_only_trained(model)}
        return [model._replace(is_only_trained=way not in evaluated) for way, model in chosen.items()]

    def _is_only_trained(self, model: UnseenModel) -> bool:
        """Whether its autocast is a block in a training step, in a file that evaluates nothing."""
        if not model.is_trained or model.origin.kind != "autocast":
            return False
        text = self._workspace.mentions.text(model.place.path)
        return ".backward(" in text and not _EVALUATES.search(text)

    def _trains(self, model: UnseenModel, recording: Recording) -> bool:
        text = self._workspace.mentions.text(model.place.path)
        is_managed = model.is_autocast or model.origin.kind == "setting"
        if is_managed or "backward" in text:
            return True
        module = self._workspace.last_good_module(model.place.path) if recording.backward_calls else None
        node = module.expression_at(model.place.span) if module else None
        function = module.function_of(node) if module and node else None
        is_evaluation = module and function and re.search("no_grad|inference_mode", module.source(function))
        return bool(recording.backward_calls) and not is_evaluation

    def _is_in_reach(self, entry: EntryPoint, recording: Recording) -> bool:
        if entry not in self._in_reach:
            self._in_reach[entry] = self._can_load(entry, recording) and not is_foreign(self._module)
        return self._in_reach[entry]

    def _can_load(self, entry: EntryPoint, recording: Recording) -> bool:
        """Whether this file belongs to the same program as a run."""
        path, project, mentions = self._module.path, self._workspace.project, self._workspace.mentions
        side, side_of_run = side_folder(path, project), side_folder(entry.path, project)
        if is_test(entry.path, project) or is_test(path, project) or side not in (None, side_of_run):
            return False
        if not path.is_relative_to(project) or side:
            return side is not None
        is_library = entry.line and self._workspace.module_in(entry.path.parent, "__init__")
        if side_of_run or is_library or is_demonstration(entry.path, project):
            return len(mentions.files_with("def forward(")) <= MAX_MODEL_FILES and _shares_folder(
                self._workspace, path, entry, recording
            )
        if (not entry.line or _MAIN in mentions.text(entry.path)) and not self._is_imported(entry, recording):
            return False
        return _shares_folder(self._workspace, path, entry, recording) or not holds_training_script(
            _branch(path, entry)
        )

    def _is_imported(self, script: EntryPoint, recording: Recording) -> bool:
        """Whether a script imports this file, or may by a computed name or by unpickling a model."""
        path = self._module.path
        if path in recording.read:
            return True
        loaded = self._workspace.imports.loaded_by(script.path)
        self._usage.files_read.update(loaded)
        if path in loaded or not loaded.isdisjoint(self._usage.importers_by_name(path)):
            return True
        return bool(_UNPICKLES.search(self._workspace.mentions.text(script.path))) and self._usage.is_loaded(path)

    def _starts(self, function: FunctionNode) -> list[list[Start]]:
        """Returns the models that use a function's class or the function itself, and then its own callers."""
        module = self._module
        top = top_definition(module, function)
        if top is None or not self._usage.is_live(module.path, top.name):
            return []
        own = [caller for caller in callers_of(module, function) if self._is_run(module, caller)]
        if not own:
            return []
        users = list(dict.fromkeys(self._models_using(module.path, top.name, _MAX_HELPER_DEPTH)))[:_MAX_USERS]
        is_inner = bool(users or _LOSS.search(top.name))
        by_itself = [_start(module, top, caller, is_inner) for caller in own] if _is_model(top) else []
        return [group for group in (users, by_itself) if group]

    def _is_run(self, module: Module, function: FunctionNode) -> bool:
        """Whether a model may call it while it computes."""
        if function.name in _RUN_BY_OTHERS or module.class_of(function) is None:
            return True
        if _SETS_UP.search(function.name):
            return False
        mentions = self._workspace.mentions
        callers = mentions.files_with(f".{function.name}")
        models = (path for path in callers if path != module.path and "def forward(" in mentions.text(path))
        return bool(callers) and (_COMPUTES.search(function.name) is not None or any(models))

    def _models_using(self, path: Path, name: str, depth: int) -> Iterator[Start]:
        """Yields the methods of the nearest models that use a definition, through any helpers and factories."""
        count = 0
        for user in self._usage.users_of(path, name):
            if not user.within and user.path == self._module.path and depth > 1:
                for alias in _aliases(self._module, name):
                    yield from self._models_using(path, alias, depth - 1)
            if not user.within or is_test(user.path, self._workspace.project) or count >= _MAX_USERS:
                continue
            module = self._workspace.last_good_module(user.path) if self._usage.is_live(*user[:2]) else None
            top = _definition(module, user.within) if module else None
            if module is None or top is None:
                continue
            count += 1
            if _is_model(top):
                is_inner = bool(_LOSS.search(top.name)) or self._is_part(user.path, top.name)
                for method in _methods_using(module, top, name):
                    yield _start(module, top, method, is_inner)
            elif depth > 1:
                yield from self._models_using(user.path, top.name, depth - 1)

    def _is_part(self, path: Path, name: str) -> bool:
        """Whether a class of a file with models builds it."""
        text = self._workspace.mentions.text
        return any(
            f"class {user.within}(" in text(user.path) and "def forward(" in text(user.path)
            for user in self._usage.users_of(path, name)
        )


def _start(module: Module, top: Definition, function: FunctionNode, takes_activations: bool) -> Start:
    owner = module.class_of(function)
    return Start(module, (owner, function) if owner else (function,), top.name, takes_activations)


def _branch(path: Path, entry: EntryPoint) -> Path:
    """Returns the outermost folder that holds a file and not the entry point. Else, the file's own folder."""
    return next((folder for folder in reversed(path.parents) if folder not in entry.path.parents), path.parent)


def _shares_folder(workspace: Workspace, path: Path, entry: EntryPoint, recording: Recording) -> bool:
    """Whether a file is below the run's own folder, in the same package, or in a folder that the run reads."""
    folder = _branch(path, entry)
    return (
        entry.path.parent in path.parents
        or workspace.module_in(folder.parent, "__init__") is not None
        or any(folder in read.parents for read in recording.read)
    )


def _definition(module: Module, name: str) -> Definition | None:
    return next((node for node in module.tree.body if isinstance(node, Definition) and node.name == name), None)


def _aliases(module: Module, name: str) -> Iterator[str]:
    """Yields the globals that hold a wrapped definition, as in `fast = torch.jit.script(slow)`."""
    for statement in module.tree.body:
        match statement:
            case ast.Assign(targets=[ast.Name(id=alias)], value=ast.Call(args=[ast.Name(id=wrapped), *_])):
                if wrapped == name != alias:
                    yield alias


def _is_model(node: Definition) -> bool:
    """Whether it reads as a module or a loss."""
    if isinstance(node, FunctionNode):
        return _LOSS.search(node.name) is not None
    methods = {member.name for member in node.body if isinstance(member, FunctionNode)}
    if any(last_name(base).endswith("Function") for base in node.bases):
        return False
    is_derived = any(re.search(r"Module|Model|Loss|Criterion", last_name(base)) for base in node.bases)
    return is_derived or bool({"forward", "training_step"} & methods) or _LOSS.search(node.name) is not None


def _methods_using(module: Module, top: Definition, name: str) -> list[FunctionNode]:
    """Returns the outermost methods of a model through which it runs what it names."""
    if isinstance(top, FunctionNode):
        return [top]
    methods = [member for member in top.body if isinstance(member, FunctionNode)]
    naming = (method for method in methods if re.search(rf"\b{name}\b", module.source(method)))
    callers = [caller for method in naming for caller in callers_of(module, method) if caller in methods]
    computing = [caller for caller in callers if not _SETS_UP.search(caller.name)]
    return computing[:1] or [method for method in methods if method.name in _RUN_BY_OTHERS][:1]
