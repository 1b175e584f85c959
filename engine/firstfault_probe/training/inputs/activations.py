"""A loss gets what it is defined on: logits, or log-probabilities over the classes."""

from __future__ import annotations

from firstfault_probe.crash.frames import Site
from firstfault_probe.steps import signed
from firstfault_probe.training import search
from firstfault_probe.training.findings import Findings
from firstfault_probe.training.graph import Graph, Node, kind_of, maker, operands, shape_of
from firstfault_probe.training.inputs.timeline import Timeline, built_site

_NO_REDUCTION = 0
_LINEAR = ("Addmm", "Mm", "Convolution", "Relu")
_CALLS = {
    "Softmax": search.calls("softmax", "Softmax"),
    "Sigmoid": search.calls("sigmoid", "Sigmoid", "expit"),
    "LogSoftmax": search.calls("log_softmax", "LogSoftmax", "cross_entropy", "CrossEntropyLoss"),
    "BinaryCrossEntropyWithLogits": search.calls("binary_cross_entropy_with_logits", "BCEWithLogitsLoss"),
    "NllLoss": search.calls("nll_loss", "NLLLoss", "cross_entropy", "CrossEntropyLoss"),
}


class Activations:
    def __init__(self, findings: Findings, timeline: Timeline, graph: Graph, step: int) -> None:
        self.findings, self.timeline, self.graph, self.step = findings, timeline, graph, step

    def check(self) -> None:
        graph = self.graph
        for node in graph.of_kind("LogSoftmax"):
            self._expect_logits(node, "the cross-entropy, which applies softmax itself")
        for node in graph.of_kind("BinaryCrossEntropyWithLogits"):
            self._expect_logits(node, "`BCEWithLogitsLoss`, which applies a sigmoid itself")
        for node in map(maker, graph.of_kind("BinaryCrossEntropy", "Log")):
            if kind_of(node) in ("Sigmoid", "Softmax") and kind_of(maker(node)) == kind_of(node):
                self._expect_logits(node, f"a second {kind_of(node).lower()} before the loss")
        for node in graph.of_kind("NllLoss"):
            if node._saved_reduction != _NO_REDUCTION:  # Without one, it serves as a `gather`.
                self._expect_log_probabilities(node, maker(node), "nll_loss", _CALLS["NllLoss"])
                self._expect_class_axis(node)
        for node in graph.of_kind("Mul", "Sub"):
            self._check_divergence(node)

    def _expect_logits(self, node: Node, consumer: str) -> None:
        activation = maker(node)
        kind = kind_of(activation)
        if kind in ("Softmax", "Sigmoid"):
            self.findings.tell(
                f"{kind.lower()}-before-loss",
                f"The output of a {kind.lower()} goes into {consumer}.",
                origin=self._origin(activation),
                at=self.timeline.line_of(self.graph, node, _CALLS[kind_of(node)]),
                step=self.step,
                is_layer=self.timeline.layer_of(activation) is not None or None,
            )

    def _expect_log_probabilities(self, node: Node, given: Node, loss: str, test: search.Test) -> None:
        is_softmax = kind_of(given) == "Softmax"
        if is_softmax or (kind_of(given) in _LINEAR and not _takes_logarithms(given)):
            what = "probabilities" if is_softmax else "logits"
            self.findings.tell(
                "loss-needs-log-probabilities",
                f"`{loss}` takes log-probabilities, and is given {what}.",
                origin=self._origin(given) if is_softmax else self.timeline.origin_of(self.graph, node, test),
                at=self.timeline.line_of(self.graph, node, test),
                step=self.step,
                is_certain=not is_softmax and loss == "nll_loss" and self.graph.is_whole_loss([node]),
                given=what,
                loss=loss,
            )

    def _expect_class_axis(self, loss: Node) -> None:
        node = operands(loss)[0]
        while kind_of(node) == "LogSoftmax":
            shape = shape_of(node) or ()
            # A square one may be a contrastive loss, which is taken both ways.
            if len(shape) == 2 and shape[0] != shape[1] and signed(node._saved_dim) % 2 == 0:
                self.findings.tell(
                    "softmax-over-batch",
                    f"`log_softmax` runs over axis 0 of {list(shape)}, which the loss takes for the samples.",
                    origin=self._origin(node, search.calls("log_softmax", "LogSoftmax")),
                    step=self.step,
                )
            node = operands(node)[0]

    def _check_divergence(self, node: Node) -> None:
        """`kl_div` leaves no node of its own: it is a product and a difference, each with a constant first."""
        users = self.graph.users[node]
        if len(users) != 1 or {kind_of(node), kind_of(users[0])} != {"Mul", "Sub"}:
            return
        if any(each.next_functions[0][0] is not None for each in (node, users[0])):
            return
        given = operands(node)[0]
        given = maker(given) if kind_of(given) in ("View", "ToCopy", "Index") else given
        if kind_of(given) not in ("Softmax", *_LINEAR):
            return
        layer, test = self.timeline.layer_of(node), search.calls("kl_div", "KLDivLoss")
        if type(layer).__name__ == "KLDivLoss" or (layer is None and self._is_only_divergence(node, test)):
            self._expect_log_probabilities(node, given, "kl_div", test)

    def _is_only_divergence(self, node: Node, test: search.Test) -> bool:
        """Whether a `kl_div` ran about then, and no `log_softmax` can have been its input."""
        products = [user for each in self.graph.of_kind("LogSoftmax", "Log") for user in self.graph.users[each]]
        has_right_one = any(kind_of(each) in ("Mul", "Sub") for each in products)
        return not has_right_one and self.timeline.line_of(self.graph, node, test) is not None

    def _origin(self, node: Node, test: search.Test | None = None) -> Site | None:
        layer = self.timeline.layer_of(node)
        if layer is not None:  # One that is made and called in one expression was never registered.
            return built_site(layer) or self.timeline.line_of(self.graph, node, _CALLS[kind_of(node)])
        return self.timeline.line_of(self.graph, node, test or _CALLS[kind_of(node)])


def _takes_logarithms(node: Node) -> bool:
    """Whether it may be an average of log-probabilities."""
    return any(kind_of(each) in ("LogSoftmax", "Log") for each in (*operands(node), maker(node)))
