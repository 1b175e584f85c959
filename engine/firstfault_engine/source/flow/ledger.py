"""What an audit notes of a run: each use of a floating-point value that a change of dtype could break."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from firstfault_engine.source.flow.values import Opaque, Table
from firstfault_engine.source.module import Module
from firstfault_engine.source.precision import DTypeName, Place

Objection = Literal[
    "mixed",  # the operands have to agree, and may not
    "refused",  # by autocast
    "unsupported",  # there is no kernel for the dtype
    "overflow",  # a number that goes with the value is beyond its dtype
    "unknown",  # nothing is known of what takes the value
    "checked",  # an assertion reads the dtype
    "saved",  # the dtype goes into a file
]


class Operand(NamedTuple):
    dtype: DTypeName
    varies: bool = False  # it may have another dtype as well
    place: Place | None = None  # where it is written, if a cast can be put there
    is_state: bool = False  # it is a whole state_dict


class Use(NamedTuple):
    name: str
    place: Place
    calls: tuple[Place, ...]
    operands: tuple[Operand, ...]
    objection: Objection | None
    is_switched_off: bool  # it is on the pass that leaves out the branches that bring in 16 bits

    @property
    def dtypes(self) -> tuple[tuple[DTypeName, bool], ...]:
        return tuple((operand.dtype, operand.varies) for operand in self.operands)


class Notes(NamedTuple):
    """What is kept of an audit's run."""

    uses: tuple[Use, ...]
    needed_device: bool  # an autocast was on whose device the code does not name


class Conflict(NamedTuple):
    """A use that an edit may break."""

    use: Use  # in the edited program
    earlier: tuple[Use, ...]  # what the original did there
    place: Place  # its line in the original


@dataclass(eq=False)
class Audit:
    """The settings and the notes of one run. It follows dtypes exactly, where a lint run looks for the riskiest."""

    edited: dict[Path, Module]  # these stand in for the files
    device: str  # supposed wherever the code does not name one
    torch_version: tuple[int, int] | None
    uses: dict[Use, None] = field(default_factory=dict)
    states: dict[Table, Place] = field(default_factory=dict)  # where each state_dict was taken
    makers: dict[Opaque, str] = field(default_factory=dict)  # the library call that gave each unknown object
    reads: list[Operand] = field(default_factory=list)  # the values whose dtype has been asked for
    arrays: list[Operand] = field(default_factory=list)  # the tensors that numpy arrays were made of
    needed_device: bool = False
