"""Reads a pickle into stand-ins. Nothing that it names is imported or called, and no key of it is hashed."""

import pickletools
from dataclasses import dataclass, field
from typing import IO, Any, BinaryIO, cast

from firstfault_engine.readers.checkpoints.formats.layout import CutShort, NotReadable

MAX_PICKLE_BYTES = 64 * 1024**2
MAX_OPERATIONS = 3_000_000  # a tensor takes about 30
MAX_ARGUMENTS = 10  # a tensor has up to 8

PERSISTENT = "persistent id"

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_TUPLES = {"EMPTY_TUPLE": 0, "EMPTY_LIST": 0, "EMPTY_SET": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_TOO_LARGE = "holds too much besides its tensors to be read"


@dataclass(slots=True, eq=False)
class StandIn:
    """A dict, a class or function, or what calling one would have made. Tuples and sets come as plain lists."""

    name: str
    arguments: list[Any] = field(default_factory=list)  # then its state, and what was appended to it
    items: list[Any] = field(default_factory=list)  # keys and values in turn


def load_inert(file: IO[bytes]) -> object:
    """Returns the pickle that starts at the file's position, and leaves the file at its end."""
    machine, source = _Machine(), _Bounded(file)
    try:
        for count, (operation, argument, _) in enumerate(pickletools.genops(cast(BinaryIO, source))):
            if count > MAX_OPERATIONS:
                raise NotReadable(_TOO_LARGE)
            machine.do(operation, argument)
        return machine.stack.pop()
    except NotReadable:
        raise
    except (ValueError, LookupError, TypeError, AttributeError):
        raise (CutShort("is cut short") if source.has_ended else NotReadable("is damaged")) from None


def _spread(arguments: Any) -> list[Any]:
    """Many stay one item, so that a pickle which uses them over and over does not have them copied each time."""
    return list(arguments) if len(arguments) <= MAX_ARGUMENTS else [arguments]


class _Bounded:
    """A file from which only so much can be read, whatever lengths a pickle states."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._left = file, MAX_PICKLE_BYTES
        self.has_ended = False

    def read(self, size: int) -> bytes:
        self._left -= size
        if self._left < 0:
            raise NotReadable(_TOO_LARGE)
        data = self._file.read(size)
        self.has_ended = len(data) < size
        return data

    def readline(self) -> bytes:
        line = self._file.readline(self._left)
        self._left -= len(line)
        self.has_ended = self._left > 0 and not line.endswith(b"\n")
        return line


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._marked: list[list[Any]] = []
        self._memo: dict[str, Any] = {}  # by text, whose hash a file cannot choose

    def do(self, operation: pickletools.OpcodeInfo, argument: Any) -> None:
        name, stack = operation.name, self.stack
        match name:
            case "BINPUT" | "LONG_BINPUT" | "PUT" | "MEMOIZE":
                self._memo[str(len(self._memo) if argument is None else argument)] = stack[-1]
            case "BINGET" | "LONG_BINGET" | "GET":
                stack.append(self._memo[str(argument)])
            case "MARK":
                self._marked.append(stack)
                self.stack = []
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "POP" if stack:
                stack.pop()
            case "DUP":
                stack.append(stack[-1])
            case "EMPTY_DICT":
                stack.append(StandIn("dict"))
            case "GLOBAL":
                stack.append(StandIn(argument[:400].replace(" ", ".")))
            case "STACK_GLOBAL":
                stack.append(StandIn(".".join(part[:200] for part in self._take(2))))
            case "BINPERSID":
                stack.append(StandIn(PERSISTENT, _spread(stack.pop())))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                called, arguments, *keywords = self._take(3 if name == "NEWOBJ_EX" else 2)
                stack.append(StandIn(called.name, _spread(arguments) + keywords))
            case "BUILD" | "APPEND":
                self._append(self._take(1))
            case "SETITEM":
                pair = self._take(2)
                stack[-1].items += pair
            case _ if name in _TUPLES:
                stack.append(self._take(_TUPLES[name]))
            case _ if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case _ if operation.arg and not operation.stack_before:  # a number, a text or bytes
                stack.append(argument)
            case _:
                self.stack = self._marked.pop()
                self._do_with_marked(name, stack)

    def _do_with_marked(self, name: str, values: list[Any]) -> None:
        match name:
            case "TUPLE" | "LIST" | "FROZENSET":
                self.stack.append(values)
            case "APPENDS" | "ADDITEMS":
                self._append(values)
            case "SETITEMS":
                self.stack[-1].items += values
            case "DICT":
                self.stack.append(StandIn("dict", items=values))
            case "INST" | "OBJ":
                self.stack.append(StandIn("object", values))
            case _ if name not in ("POP", "POP_MARK"):
                raise ValueError(name)

    def _take(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _append(self, values: list[Any]) -> None:
        target = self.stack[-1]
        (target.arguments if isinstance(target, StandIn) else target).extend(values)
