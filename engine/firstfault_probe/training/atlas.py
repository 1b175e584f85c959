"""Which module owns a parameter, where that stands in its model, and what a person calls it."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable

from torch import Tensor, nn

from firstfault_probe.crash.construction import built_modules, built_sites
from firstfault_probe.crash.frames import Site
from firstfault_probe.crash.objects import registered
from firstfault_probe.training import source
from firstfault_probe.wrappers import without_wrappers

MAX_NAMED = 3


class Atlas:
    """A map of the living modules. It keeps them alive, so it is made for one verdict and dropped."""

    def __init__(self, also: Iterable[nn.Module] = ()) -> None:
        self.modules = list({id(each): each for each in [*built_modules(), *also]}.values())
        self._parents: dict[int, tuple[nn.Module, str]] = {}
        self._owners: dict[int, nn.Module] = {}
        for module in self.modules:
            for name, child in registered(module, "_modules").items():
                self._parents.setdefault(id(child), (module, name))
            for parameter in registered(module, "_parameters").values():
                self._owners.setdefault(id(parameter), module)

    def owner(self, parameter: Tensor) -> nn.Module | None:
        return self._owners.get(id(parameter))

    def owners(self, parameters: Iterable[Tensor]) -> list[nn.Module]:
        found = (self.owner(each) for each in parameters)
        return list({id(each): each for each in found if each is not None}.values())

    def lineage(self, module: nn.Module) -> list[nn.Module]:
        """The module, its parent, and so on up to the model."""
        line = [module]
        while (parent := self._parents.get(id(line[-1]))) and not any(parent[0] is each for each in line):
            line.append(parent[0])
        return line

    def root(self, module: nn.Module) -> nn.Module:
        return self.lineage(module)[-1]

    def path(self, module: nn.Module) -> str:
        *inner, root = self.lineage(module)
        return without_wrappers([self._parents[id(each)][1] for each in reversed(inner)], type(root).__name__)

    def name(self, module: nn.Module) -> str:
        """Its path in the model. A model, and a path that is only a number, get the model's variable."""
        path = self.path(module)
        if path and not path[0].isdigit():
            return path
        root = self.root(module)
        return ".".join(filter(None, [variable_of(root) or type(root).__name__, path]))

    def names(self, modules: list[nn.Module]) -> str:
        """Such as "`encoder` and `head`": a parent stands for its layers where all that have weights are meant."""
        meant = set(map(id, modules))
        tops: dict[int, nn.Module] = {}
        left_out = (each for each in self.modules if id(each) not in meant and registered(each, "_parameters"))
        mixed = {id(each) for module in left_out for each in self.lineage(module)}
        for module in modules:
            top, *parents = self.lineage(module)
            for parent in parents:
                if id(parent) in mixed:
                    break
                top = parent
            tops[id(top)] = top
        return listed([f"`{self.name(each)}`" for each in tops.values()])

    def words(self, module: nn.Module) -> set[str]:
        """The words of its path, of its classes, and of its model's variable."""
        line = self.lineage(module)
        classes = [type(each).__name__ for each in line[:-1] or line]
        return source.words_in(self.path(module), variable_of(line[-1]) or "", *classes)


def built_line(module: nn.Module) -> Site | None:
    return next(reversed(built_sites(module)), None)


def variable_of(model: nn.Module) -> str | None:
    """The name that it was first given."""
    for site in reversed(built_sites(model)):
        if assigning := [each for each in source.enclosing(site) if isinstance(each.node, (ast.Assign, ast.AnnAssign))]:
            named = re.match(r"([\w.]+)(:| =)", assigning[0].text)
            return named[1] if named and len(assigning) == 1 else None
    return None


def listed(names: list[str]) -> str:
    if len(names) > MAX_NAMED:
        names = [*names[: MAX_NAMED - 1], f"{len(names) - MAX_NAMED + 1:,} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
