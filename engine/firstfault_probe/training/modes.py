"""Checks that training runs in training mode, and evaluation without dropout."""

from __future__ import annotations

import ast
import functools
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from firstfault_probe.crash.frames import Site, running_sites
from firstfault_probe.identity import ById, IdSet
from firstfault_probe.tensors import all_tensors_in
from firstfault_probe.training import source
from firstfault_probe.training.evaluations import ON_PURPOSE, Purpose, purpose_of
from firstfault_probe.training.graph import leaves_of, nodes_under
from firstfault_probe.training.history import is_loading
from firstfault_probe.training.loop import Loop, Observer, users_line
from firstfault_probe.training.optimizers import held_by
from firstfault_probe.training.taps import uses_cuda

STRIKES = 2
KEEPING_WORDS = {"keep", "keeps", "stay", "stays", "frozen", "freeze", "purpose", "deliberately", "throughout"}
PATIENCE = 2  # steps in which a doubtful evaluation may show itself to be a part of each
MAX_SUSPECTS = 256
DROPOUT, BATCH_NORM = "dropout", "BatchNorm"
_OWN_DROPOUT = (nn.RNNBase, nn.MultiheadAttention)


@dataclass
class _Pass:
    """A call of a model."""

    model: weakref.ref[nn.Module]
    stack: list[Site]
    input: IdSet  # its first tensor
    is_training: bool
    has_grad: bool
    active: set[str] = field(default_factory=set)  # the kinds of layers that ran in training mode
    resting: set[str] = field(default_factory=set)  # and in eval mode
    newest_node: int = -1


@dataclass
class _ModelUse:
    """How a model has been trained and evaluated so far."""

    trained_at: set[Site] = field(default_factory=set)  # the lines of its calls that led to a backward pass
    trained_in_mode: set[Site] = field(default_factory=set)  # those of them in training mode
    was_evaluated: Purpose | None = None  # since it was put in eval mode
    strikes: int = 0


@dataclass
class _Switch:
    """The last call of `train` or `eval` on a module."""

    site: Site | None
    passes: int
    is_by_loader: bool


class Modes(Observer):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._uses: ById[_ModelUse] = ById()
        self._switches: ById[_Switch] = ById()
        self._pass: _Pass | None = None
        self._passes: list[_Pass] = []  # since the last backward pass
        self._trained: list[_Pass] = []  # since the last step
        self._measured_in: dict[Site, int] = {}  # the step in which each line last ran without gradients
        self._suspects: list[tuple[_Pass, int]] = []  # evaluations in training mode, with their step or -1 if sure
        self._generator: tuple[int, Tensor] | None = None
        self._has_reference = False  # an untrained model runs beside it, as in DPO, which wants no dropout

    def mode_set(self, module: nn.Module, is_training: bool) -> None:
        if not is_training and module.training:
            self._use_of(module).was_evaluated = None
        if module.training or is_training or self.loop.is_hooked:
            site = users_line() if self.loop.is_hooked or not is_training else None
            is_by_loader = not is_training and is_loading()
            self._switches[module] = _Switch(site, self.loop.passes, is_by_loader)

    def model_called(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = IdSet(all_tensors_in([args, kwargs])[:1])
        self._pass = _Pass(weakref.ref(model), running_sites(), given, model.training, torch.is_grad_enabled())

    def module_called(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if self._pass is None:
            return
        if kind := _kind_of(module):
            (self._pass.active if module.training else self._pass.resting).add(kind)
            if kind == DROPOUT and module.training and not self._pass.is_training:
                self._check_built_dropout(module)
        if not module.training and _bare_dropout(type(module)):
            self._generator = id(module), _generator_state()

    def module_returned(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if self._generator and self._generator[0] == id(module):
            before, self._generator = self._generator[1], None
            if not torch.equal(before, _generator_state()):
                self._tell_dropout(_bare_dropout(type(module)), "Functional dropout is called without `training=`")

    def model_returned(self, model: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        done, self._pass = self._pass, None
        if done is None or output is None or not (done.active or done.resting):
            return
        nodes = [each.grad_fn for each in all_tensors_in(output) if each.grad_fn is not None]
        done.newest_node = max((node._sequence_nr() for node in nodes), default=-1)
        self._passes.append(done)

    def hooks_changed(self, is_hooked: bool) -> None:
        if not is_hooked:
            self._pass = None
            # Calls with gradients may yet lead to a backward pass.
            self._close([each for each in self._passes if not each.has_grad], [])
            self._passes = []

    def before_backward(self, roots: list[Tensor]) -> None:
        passes, self._passes = self._passes, []
        # Without an optimizer's steps, suspects wait until the job ends.
        is_awaited = (self.loop.steps or self.loop.is_hooked) and any(call.has_grad for call, _ in self._suspects)
        if passes or is_awaited:
            nodes = nodes_under(root.grad_fn for root in roots)
            leaves = set(map(id, leaves_of(nodes)))
            numbers = {node._sequence_nr() for node in nodes}
            self._suspects = [each for each in self._suspects if each[0].newest_node not in numbers]
            trained = [each for each in passes if each.has_grad and _has_weight_among(each, leaves)]
            oldest = min(numbers, default=0)
            # A call that ended before this graph began has no part in it.
            trained = [each for each in trained if each.newest_node >= oldest] or trained[-1:]
            self._trained += trained
            others = [each for each in passes if each.newest_node < oldest]
            self._close([each for each in others if not any(each is other for other in trained)], trained)

    def differentiated(self) -> None:
        self._passes = [each for each in self._passes if not each.has_grad]

    def job_ended(self) -> None:
        if self.loop.passes:
            self._close(self._passes, [])
            self._settle(is_over=True)

    def after_step(self, optimizer: Optimizer) -> None:
        if self._trained:
            held = {id(each) for each in held_by(optimizer) if each.grad is not None}
            trained = {id(each.model()): each for each in self._trained if _has_weight_among(each, held)}
            self._trained = [each for each in self._trained[-64:] if id(each.model()) not in trained]
            for each in trained.values():
                self._judge_training(each)
        if self._suspects:
            self._settle(is_over=False)

    def _use_of(self, model: nn.Module) -> _ModelUse:
        return self._uses.get(model) or self._uses.setdefault(model, _ModelUse())

    def _close(self, others: list[_Pass], trained: list[_Pass]) -> None:
        """Judge the calls that led to no backward pass."""
        for each in trained:
            if (model := each.model()) is not None:
                self._use_of(model).trained_at.update(each.stack)
        for each in others:
            if (model := each.model()) is None or not each.stack:
                continue
            use = self._use_of(model)
            purpose = purpose_of(each.stack, use.trained_at)
            self._has_reference |= not use.trained_at and bool(trained)
            if not each.is_training:
                use.was_evaluated = max(purpose, use.was_evaluated or Purpose.OTHER)
            elif purpose and each.active and self._is_forgotten(each, model, others, purpose):
                del self._suspects[MAX_SUSPECTS:]
                is_doubtful = purpose is Purpose.MEASURES or each.has_grad
                self._suspects.append((each, self.loop.steps if is_doubtful else -1))
                if is_doubtful and self.loop.is_news(each.stack[-1]):
                    self.loop.inspect(PATIENCE + 1)

    def _is_forgotten(self, call: _Pass, model: nn.Module, others: list[_Pass], purpose: Purpose) -> bool:
        """Whether nothing says that this evaluation is meant to run in training mode."""
        if purpose is Purpose.MEASURES and (call.has_grad or DROPOUT not in call.active):
            return False
        if not self._use_of(model).trained_at or call.resting:
            return False
        if call.has_grad and call.stack[-1] in self._use_of(model).trained_at:
            return False
        alike = [each for each in others if each.stack == call.stack]
        if sum(given in each.input for given in call.input for each in alike) > 1:  # Monte Carlo dropout
            return False
        switch = self._switches.get(model)
        is_asked_for = switch and switch.passes == self.loop.passes and _is_just_before(switch.site, call.stack)
        return not is_asked_for

    def _settle(self, is_over: bool) -> None:
        """Tell of the suspects, but for the doubtful ones that come in every step."""
        suspects, self._suspects = self._suspects, []
        steps: dict[Site, set[int]] = {}
        for call, step in suspects:
            steps.setdefault(call.stack[-1], set()).add(step)
        for call, step in suspects:
            site = call.stack[-1]
            if step >= 0 and (len(steps[site]) > 1 or site in self._measured_in):
                self._measured_in[site] = step
            elif step >= 0 and self.loop.steps < step + PATIENCE and not is_over:
                self._suspects.append((call, step))
            else:
                kinds = " and ".join(sorted(call.active, reverse=True))
                summary = f"The model is evaluated in training mode, with {kinds} active, so the results are off."
                at = call.stack[-2] if len(call.stack) > 1 else None
                self.findings.tell("evaluation-in-train-mode", summary, origin=site, at=at, step=self.loop.step)

    def _judge_training(self, call: _Pass) -> None:
        model = call.model()
        assert model is not None
        use = self._use_of(model)
        if call.active:
            use.trained_in_mode.update(call.stack[-1:])
        use.strikes = 0 if call.is_training or call.active else use.strikes + 1
        if use.strikes != STRIKES:
            return
        switch = next((found for each in [model, *model.children()] if (found := self._switches.get(each))), None)
        if switch is None or switch.site is None:
            return
        if switch.is_by_loader:
            is_mistake = DROPOUT in call.resting and not self._has_reference
            summary = "The model is trained in eval mode, in which `from_pretrained` returns it, so dropout is off."
        else:
            # An `eval()` that no evaluation follows is how dropout is switched off on purpose.
            is_resumed = use.was_evaluated is not None and bool(use.trained_in_mode & set(call.stack[-1:]))
            is_mistake = is_resumed or (use.was_evaluated or Purpose.OTHER) > Purpose.OTHER
            is_mistake = is_mistake and (is_resumed or not _is_beside(switch.site, call.stack, use.was_evaluated))
            is_mistake = is_mistake and not source.words_in(source.comments_at(switch.site)) & KEEPING_WORDS
            effects = {DROPOUT: "dropout is off", BATCH_NORM: "BatchNorm no longer follows the data"}
            effect = " and ".join(text for kind, text in effects.items() if kind in call.resting)
            summary = f"Training goes on in eval mode after an evaluation, so {effect}."
        if is_mistake:
            at = call.stack[-1] if call.stack else None
            self.findings.tell("training-in-eval-mode", summary, origin=switch.site, at=at, step=self.loop.step)

    def _check_built_dropout(self, module: nn.Module) -> None:
        caller = users_line()
        if caller is None or len(self.loop.running) < 2 or not isinstance(module, nn.modules.dropout._DropoutNd):
            return
        if caller[0] in set(source.methods_of(type(self.loop.running[-2]))):
            built = f"{type(module).__name__}("
            site = next((each.site for each in source.statements_of(caller[0]) if built in each.text), None)
            self._tell_dropout(site, "A Dropout layer is built anew in `forward`, where `eval()` cannot reach it")

    def _tell_dropout(self, site: Site | None, cause: str) -> None:
        if site is None:
            return
        names = [type(each).__name__ for each in self.loop.running]
        texts = [source.comments_at(site), *names, *(each[0].co_name for each in running_sites())]
        if not source.words_in(*texts) & (ON_PURPOSE | {"bayesian", "prenet", "always"}):
            summary = f"{cause}, so it stays on in eval mode and the model's results are random."
            self.findings.tell("dropout-in-eval-mode", summary, origin=site, step=self.loop.step)


def _kind_of(module: nn.Module) -> str | None:
    """The kind of behaviour that the module's mode switches, if any."""
    kind: type = type(module)
    own = vars(module)
    if isinstance(module, nn.modules.batchnorm._BatchNorm):
        return BATCH_NORM if own.get("track_running_stats") else None
    if isinstance(module, nn.modules.dropout._DropoutNd):
        return DROPOUT if own.get("p") else None
    if isinstance(module, _OWN_DROPOUT):
        return DROPOUT if own.get("dropout") and own.get("num_layers") != 1 else None
    return DROPOUT if any("self.training" in text for _, text in _dropout_calls(kind)) else None


@functools.lru_cache(maxsize=1024)
def _dropout_calls(kind: type) -> list[tuple[Site, str]]:
    """The calls of functional dropout in the user's class, each with its text and that of the `if`s around it."""
    calls = []
    for code in source.methods_of(kind):
        if not any(name.startswith("dropout") for name in code.co_names):
            continue
        for statement in source.statements_of(code):
            for node in statement.parts:
                if isinstance(node, ast.Call) and _is_functional_dropout(node):
                    site = statement.site_of(node)
                    around = [each.text for each in source.enclosing(site)]
                    calls.append((site, "training" * (len(node.args) > 2) + " ".join(around)))
    return calls


def _is_functional_dropout(call: ast.Call) -> bool:
    owner, _, name = ast.unparse(call.func).rpartition(".")
    return name.startswith("dropout") and owner.rpartition(".")[2] in ("F", "functional")


def _bare_dropout(kind: type) -> Site | None:
    return next((site for site, text in _dropout_calls(kind) if "train" not in text), None)


def _generator_state() -> Tensor:
    """Reading it draws no number, and waits for no device."""
    on_device = [torch.cuda.get_rng_state()] if uses_cuda() else []
    return torch.cat([torch.get_rng_state(), *on_device])


def _has_weight_among(call: _Pass, keys: set[int]) -> bool:
    model = call.model()
    return model is not None and any(id(each) in keys for each in nn.Module.parameters(model))


def _is_just_before(switch: Site | None, stack: list[Site]) -> bool:
    """Whether `train()` was called for this very call: in one of the three lines before it."""
    return switch is not None and any(code is switch[0] and 0 < line - switch[1] <= 3 for code, line in stack)


def _is_beside(switch: Site, stack: list[Site], evaluation: Purpose | None) -> bool:
    """Whether the `eval()` stands in the training function itself, with no clear evaluation to explain it."""
    return evaluation is not Purpose.EVALUATES and any(code is switch[0] for code, _ in stack)
