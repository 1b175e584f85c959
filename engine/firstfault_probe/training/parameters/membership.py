"""Checks that the weights that get gradients are registered in their model, and are in an optimizer.

A "stray" is a tensor that a backward pass reaches and that no optimizer holds.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from firstfault_probe.crash.construction import built_sites
from firstfault_probe.crash.frames import Site
from firstfault_probe.crash.objects import is_module, is_tensor, members, stored
from firstfault_probe.identity import ById, IdSet
from firstfault_probe.training import search, source
from firstfault_probe.training.atlas import built_line
from firstfault_probe.training.graph import leaves_of, nodes_under
from firstfault_probe.training.history import History
from firstfault_probe.training.loop import Loop, Observer
from firstfault_probe.training.parameters.evidence import STRIKES, Step, Strikes
from firstfault_probe.training.parameters.intent import FIXED_WORDS, PARTIAL_WORDS, UNTRAINED_WORDS

MAX_NESTING = 2
_REGISTRIES = ("_parameters", "_modules")


class Membership(Observer):
    def __init__(self, loop: Loop, history: History) -> None:
        super().__init__(loop)
        self._history = history
        self._strikes = Strikes()
        self._judged = IdSet()
        self._told: ById[tuple[str, Site | None]] = ById()
        self._managed = IdSet()  # the strays that something other than an optimizer changes
        self._model_began = 0  # on the history's clock
        self._known = IdSet()  # the modules that have been called
        self._newborn: ById[tuple[Site, str]] = ById()
        self._rebuilt: Counter[tuple[Site, str]] = Counter()

    def module_called(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        """Note the parameters that have been made within the model's call."""
        for parameter in module._parameters.values():
            is_new = parameter is not None and self._history.of(parameter).born > self._model_began > 0
            # An old module may be given new parameters, as sharding does.
            if is_new and module not in self._known and (site := _line_in_forward(module)):
                self._newborn[parameter] = site, type(module).__name__
        self._known.add(module)

    def model_called(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._model_began = self._history.now

    def before_backward(self, roots: list[Tensor]) -> None:
        """A layer that is built in each forward pass is gone by the optimizer's step."""
        if not len(self._newborn):
            return
        leaves = leaves_of(nodes_under(root.grad_fn for root in roots))
        for site, kind in {found for leaf in leaves if (found := self._newborn.get(leaf))}:
            self._rebuilt[site, kind] += 1
            if self._rebuilt[site, kind] == STRIKES and self.loop.steps:
                summary = f"A new {kind} is built in each forward pass, so its weights never learn."
                is_random = "Norm" not in kind and kind != "PReLU"  # These start with weights that do no harm.
                self._tell("layer-built-in-forward", summary, site, [], layer=kind, is_certain=is_random)
        self._newborn = ById()

    def judge(self, step: Step) -> None:
        self._withdraw(step)
        if not step.is_direct:
            return
        for stray in step.strays:
            if id(stray) in step.has_moved:
                self._managed.add(stray)
        new = [each for each in step.strays if each not in self._judged]
        due = [each for each in new if self._strikes.count(each, True) >= STRIKES]
        if len(due) < len(new) and self.loop.is_news("strays"):
            self.loop.inspect(STRIKES)
        for stray in due:
            self._judged.add(stray)
        # Only some are sampled, so one that is updated by hand speaks for all.
        if not due or any(each in self._managed for each in due):
            return
        due = [each for each in due if each.grad is not None]
        owned = [each for each in due if step.atlas.owner(each) is not None]
        self._loose_tensors(step, [each for each in due if step.atlas.owner(each) is None])
        owned = self._late(step, self._unregistered(step, owned))
        if owned and not (step.has_gradient or any(id(each) in step.reached for each in step.held)):
            self._other_model(step, owned)
        elif owned:
            self._left_out(step, owned)

    def _withdraw(self, step: Step) -> None:
        for parameter in step.held + [each for each in step.strays if id(each) in step.has_moved]:
            if told := self._told.pop(parameter):
                self.findings.withdraw(*told, "These weights are updated after all.")

    def _tell(self, check: str, summary: str, origin: Site | None, weights: list[Tensor], **facts: Any) -> None:
        """A finding that is not certain is withdrawn if its weights are trained later."""
        for each in () if facts.setdefault("is_certain", True) else weights:
            self._told[each] = check, origin
        self.findings.tell(check, summary, origin=origin, step=self.loop.step, **facts)

    def _loose_tensors(self, step: Step, leaves: list[Tensor]) -> None:
        """Tensors that a module keeps as plain attributes, or in plain containers."""
        wanted = set(map(id, leaves))
        for holder, _ in step.calls.values() if wanted else ():
            for name, value, container in _loose_members(holder):
                if not (is_tensor(value) and value.requires_grad):
                    continue
                under = [value] if value.is_leaf else leaves_of(nodes_under([value.grad_fn]))
                origin = _assignment(holder, name, constructor_only=True)
                if not (origin and under and all(id(each) in wanted for each in under)):
                    continue
                if container and isinstance(value, nn.Parameter):
                    self._tell_unregistered(holder, name, container, origin, under, "Parameter")
                elif not search.is_said(f".{name}.grad"):  # as a mask is whose gradient rates the heads
                    summary = (
                        f"`self.{name}` gets gradients but is no registered Parameter, so no optimizer updates it."
                    )
                    # A plain tensor may have an optimizer of its own later, or be a constant with a needless flag.
                    is_certain = all(isinstance(each, nn.Parameter) for each in under)
                    self._tell("tensor-not-a-parameter", summary, origin, under, attribute=name, is_certain=is_certain)

    def _unregistered(self, step: Step, strays: list[Tensor]) -> list[Tensor]:
        """Tell of the layers in plain containers, and return the other strays."""
        left = {id(each): each for each in strays}
        for holder in step.atlas.modules if strays else ():
            own = set(source.methods_of(type(holder)))
            for name, value, container in _loose_members(holder) if own else ():
                if not (container and is_module(value) and step.atlas.root(value) is value):
                    continue
                weights = [left.pop(id(each)) for each in value.parameters() if id(each) in left]
                is_own = any(code in own for code, _ in built_sites(value))
                if weights and not self._is_hidden(value, name, weights[0], is_own):
                    origin = _assignment(holder, name) or built_line(value)
                    self._tell_unregistered(holder, name, container, origin, weights, "Module")
        return list(left.values())

    def _is_hidden(self, model: nn.Module, name: str, weight: Tensor, is_built_by_holder: bool) -> bool:
        """Whether it is in a list on purpose, to keep it out of the optimizer and the checkpoint."""
        words = source.words_in(name)
        if not model.training or words & UNTRAINED_WORDS or self._history.of(weight).is_loaded:
            return True
        return not is_built_by_holder and bool(words & FIXED_WORDS or not self._history.is_fresh(weight, model))

    def _tell_unregistered(
        self, holder: nn.Module, name: str, kind: str, origin: Site | None, weights: list[Tensor], of: str
    ) -> None:
        summary = (
            f"`self.{name}` of {type(holder).__name__} is a plain {kind}, so the weights in it are not among the "
            "model's parameters: they are never updated or saved."
        )
        container = f"nn.{of}{'Dict' if kind == 'dict' else 'List'}"
        facts = {"attribute": name, "container": container, "fits_container": _fits(stored(holder)[name]) or None}
        self._tell("layers-not-registered", summary, origin, weights, **facts)

    def _late(self, step: Step, strays: list[Tensor]) -> list[Tensor]:
        """Tell of the layers that joined the optimizer's model after it was made, and return the other strays."""
        atlas = step.atlas
        models = {id(atlas.root(each)) for each in atlas.owners(step.held) if id(each) in step.calls}
        is_idle = not step.has_gradient
        groups: dict[tuple[Site | None, str], list[Tensor]] = {}
        left, thawed = [], []
        for stray in strays:
            lineage, past = atlas.lineage(atlas.owners([stray])[0]), self._history.of(stray)
            attached = (self._history.attachments.get(each) for each in lineage)
            late = [each for each in attached if each and each.time > step.making.time]
            is_of_model = id(lineage[-1]) in models or (self.loop.is_compiled and not is_idle and len(lineage) > 1)
            if late and _is_never_trained(step, lineage[0], stray, self._history):
                continue
            if late and (is_of_model or is_idle):
                groups.setdefault((late[-1].site, "replaced" if late[-1].has_replaced else "added"), []).append(stray)
            elif is_of_model and past.born > step.making.time and not past.is_loaded:
                groups.setdefault((past.born_at, "made"), []).append(stray)
            elif is_of_model and past.frozen_for >= step.making.time > 0:
                thawed.append(stray)
            else:
                left.append(stray)
        if thawed:
            names = atlas.names(atlas.owners(thawed))
            summary = f"{names} has been unfrozen but is not in the optimizer, which was built while it was frozen."
            self._tell(
                "unfrozen-but-not-in-optimizer", summary, step.making.site, thawed, layers=names, is_certain=False
            )
        for (origin, how), weights in groups.items():
            names = atlas.names(atlas.owners(weights))
            summary = (
                f"{names} was {how} after the optimizer was built, so it is not in the optimizer and never learns."
            )
            facts = {"layers": names, "optimizer": step.making.site, "is_certain": how != "added"}
            self._tell("optimizer-built-too-early", summary, origin, weights, **facts)
        return left

    def _other_model(self, step: Step, strays: list[Tensor]) -> None:
        if step.is_differentiated or any(step.call_of(each) for each in step.held):
            return
        owners = step.atlas.owners(strays)
        summary = (
            "None of the optimizer's parameters is used in the forward pass, and the model that gets the gradients "
            "is in no optimizer, so nothing learns."
        )
        origin, built = step.making.site, built_line(step.atlas.root(owners[0]))
        self._tell("optimizer-of-another-model", summary, origin, strays, model=built, at=step.site)

    def _left_out(self, step: Step, strays: list[Tensor]) -> None:
        """Leaving a part out is also a way to freeze it, so this takes a part that no one would keep as it is."""
        atlas = step.atlas
        everything = [step.reached[key] for key in step.reached.keys() - set(map(id, step.strays))]
        trained = [(each, call) for each in everything if (call := step.call_of(each))]
        if not trained:  # An input is optimized, or the calls were not seen.
            return
        models = {id(atlas.root(each)) for each in atlas.owners(each for each, _ in trained)}
        said = [atlas.words(each) for each in atlas.owners(each for each, _ in trained)]
        comments = source.words_in(source.comments_at(step.making.site)) if step.making.site else set()
        if any(words & PARTIAL_WORDS for words in said) or comments & (FIXED_WORDS | PARTIAL_WORDS):
            return
        # Whoever lists several parts, and most of the weights, means to list them all.
        groups = step.optimizer.param_groups
        is_list = len(groups) > 1 or source.text_at(step.making.site).count(".parameters()") > 1
        is_most = sum(map(Tensor.numel, step.held)) > sum(map(Tensor.numel, strays))
        is_for_all = (is_list and is_most) or not all(group["params"] for group in groups)
        first = min(call.order for _, call in trained)  # What is frozen on purpose comes before what is trained.
        originals = [(built_sites(atlas.owner(each)), each.shape) for each, _ in trained]
        forgotten = []
        for stray in strays:
            [owner], call = atlas.owners([stray]), step.call_of(stray)
            if (
                call
                and owner.training
                and self._history.is_fresh(stray, owner)
                and not atlas.words(owner) & FIXED_WORDS
            ):
                is_apart = id(atlas.root(owner)) not in models
                if is_apart and (built_sites(owner), stray.shape) in originals:  # a copy, such as a target network
                    continue
                forgotten += [stray] if is_apart or is_for_all or call.order > first else []
        # Of a model that is tuned in part, such as by its biases or its adapters, much more is left out.
        within = [each for each in strays if id(atlas.root(atlas.owners([each])[0])) in models]
        is_split = bool(set(map(id, atlas.owners(within))) & set(map(id, atlas.owners(step.held))))
        is_whole = not is_split and set(map(id, within)) <= set(map(id, forgotten))
        if forgotten and is_whole and not _are_filled_by_hand(list(map(atlas.name, atlas.owners(forgotten)))):
            names = atlas.names(atlas.owners(forgotten))
            summary = f"{names} gets gradients but is not in the optimizer, so it keeps its random first weights."
            facts = {"layers": names, "built": built_line(atlas.owners(forgotten)[0]), "is_certain": False}
            self._tell("parameters-not-in-optimizer", summary, step.making.site, forgotten, **facts)


def _is_never_trained(step: Step, owner: nn.Module, weight: Tensor, history: History) -> bool:
    """Whether it is a teacher, a target network or the like. With random weights of its own, it is a head."""
    if not source.words_in(step.atlas.path(owner)) & UNTRAINED_WORDS:
        return False
    return step.is_copy(owner) or not owner.training or not history.is_fresh(weight, owner)


def _are_filled_by_hand(names: list[str]) -> bool:
    """Whether the user's code copies weights into one of these layers, as it does word vectors."""
    either = "|".join({re.escape(name.rpartition(".")[2]) for name in names})
    return bool(search.files_matching(rf"\b({either})\]?\.weight(\.data)?(\.copy_\(|\s*=(?!=))"))


def _line_in_forward(module: nn.Module) -> Site | None:
    """The line outside any constructor that built the module, unless it is a fixed filter, or random on purpose."""
    site = next((each for each in reversed(built_sites(module)) if each[0].co_name != "__init__"), None)
    if site is None or "weight" in site[0].co_names:
        return None
    words = source.words_in(site[0].co_name, source.text_at(site), source.comments_at(site))
    return None if words & {"random", "rand", "augment", "augmentation"} else site


def _fits(container: Any) -> bool:
    """Whether a ModuleList or ModuleDict would take all that is in it."""
    is_dict = isinstance(container, dict)
    return all(
        is_module(each)
        and (not is_dict or (type(key) is str and key.isidentifier() and not hasattr(nn.ModuleDict, key)))
        for key, each in members(container)
    )


def _loose_members(module: nn.Module) -> Iterator[tuple[str, Any, str]]:
    """Each plain attribute's name, with each value in it, and the kind of container that holds that."""
    for name, value in stored(module).items():
        if name not in _REGISTRIES:
            kind = "dict" if isinstance(value, dict) else "list" if isinstance(value, (list, tuple)) else ""
            yield from ((name, each, kind) for each in _flattened(value, MAX_NESTING))


def _flattened(value: Any, depth: int) -> Iterator[Any]:
    yield value
    for at, (_, each) in enumerate(members(value) if depth else ()):
        if at > 1000:
            return
        yield from _flattened(each, depth - 1)


def _assignment(module: nn.Module, name: str, constructor_only: bool = False) -> Site | None:
    found = (each for each in source.lines_setting(module, name) if each.function == "__init__" or not constructor_only)
    return next((each.site for each in found), None)
