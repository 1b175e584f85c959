"""Records what one pass of the interpreter saw. Only its snapshots hold syntax trees, so files can be dropped."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from firstfault_engine.analysis.flow.core.ledger import Notes
from firstfault_engine.analysis.flow.core.values import Const, Tensor
from firstfault_engine.analysis.module import Span
from firstfault_engine.analysis.precision import CallSite, DTypeName, LayerUse, Origin, Place, Precision, bf16_origin

if TYPE_CHECKING:
    from firstfault_engine.analysis.flow.core.snapshots import CallSnapshot


class EntryPoint(NamedTuple):
    """A function or method by the line of its `def`, or with line 0 a file's own statements."""

    path: Path
    line: int


class FunctionName(NamedTuple):
    """A function or method in a way that outlasts edits."""

    path: Path
    owner: str  # its class, or ""
    name: str


class CallContext(NamedTuple):
    autocast: Origin | None  # the fp16 autocast that is on
    calls: tuple[Place, ...]
    is_half: bool  # the function at work was handed fp16, in any way


class Observation(NamedTuple):
    tensor: Tensor
    constants: tuple[Const, ...]
    call_context: CallContext
    is_rank: bool = False


class UnseenModel(NamedTuple):
    """A model whose class is out of view, at work in 16 bits."""

    place: Place
    dtype: DTypeName
    origin: Origin
    is_autocast: bool  # else its weights are cast
    is_trained: bool
    is_only_trained: bool = False  # it is never evaluated in these 16 bits


class Evaluated(NamedTuple):
    name: str
    operands: tuple[Tensor, ...]
    result: Tensor
    call_context: CallContext
    is_in_place: bool
    records_gradients: bool
    refused_by: Origin | None = None


@dataclass(eq=False)
class Recording:
    operations: defaultdict[Path, dict[Span, list[Evaluated]]] = field(default_factory=lambda: defaultdict(dict))
    observations: defaultdict[Path, dict[Span, list[Observation]]] = field(default_factory=lambda: defaultdict(dict))
    callees: dict[Place, str | EntryPoint] = field(default_factory=dict)
    reached: set[EntryPoint] = field(default_factory=set)
    read: set[Path] = field(default_factory=set)
    imported: set[str] = field(default_factory=set)  # each part of each dotted name, found or not
    uses: list[LayerUse] = field(default_factory=list)
    sources: set[Origin] = field(default_factory=set)  # the casts, autocasts and settings that were computed with
    sites: set[CallSite] = field(default_factory=set)
    backward_calls: dict[Place, bool] = field(default_factory=dict)  # whether the loss is seen to come from fp16
    wrapped: dict[int, Place] = field(default_factory=dict)  # where DDP or FSDP takes each module, by its number
    snapshots: "dict[FunctionName, list[CallSnapshot]]" = field(
        default_factory=dict
    )  # only to files that an editor has open
    refusals: set[CallSite] = field(default_factory=set)  # the ways to operators that autocast refuses
    audits: dict[object, Notes | None] = field(default_factory=dict)  # from the same entry point; None if one gave up
    unseen_models: dict[object, UnseenModel] = field(default_factory=dict)  # one of each kind
    has_bf16: bool = False  # a model or a block is put in bf16
    is_of_library: bool = False  # it starts at a definition, which its users may call in other ways
    reads_configuration: bool = False
    is_complete: bool = True
    steps: int = 0


def precision_of(tensor: Tensor, call_context: CallContext) -> Precision:
    cast = min(tensor.casts, key=lambda origin: origin.place, default=None)
    return Precision(
        dtype="fp32" if tensor.dtype == "fp64" else tensor.dtype,
        autocast=call_context.autocast,
        origin=tensor.origin if tensor.dtype == "fp16" else None,
        calls=call_context.calls,
        learned=tensor.learned,
        cast=cast,
        is_tensor=not tensor.guessed,
        product=tensor.product,
        unscaled=tensor.unscaled,
        bf16=bf16_origin(tensor.dtype, tensor.origin),
        varies=tensor.varies,
        facts=tensor.facts,
    )
