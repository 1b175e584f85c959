"""Tells generated keys from words, names and numbers, by how their characters are mixed."""

from firstfault_engine.lazy_pattern import lazy_pattern

_RUN = lazy_pattern(r"[A-Za-z0-9]{8,}")
_PIECE = lazy_pattern(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")  # of `ResNet50V2`: Res, Net, 50, V, 2
_HEXADECIMAL = lazy_pattern(r"(?i)(?=[\d-]*[a-f])(?=[a-f-]*\d)[\da-f][\da-f-]{15,}")
_MIN_PIECES = 4
_WORD_LENGTH = 3  # the pieces of a name are longer than this on average, and those of base64 about 2


def has_random_part(text: str) -> bool:
    """Whether some of it looks generated: true of `x7Kp2mQ9` and a UUID, false of `layers.0.conv1` and `resnet50`."""
    return bool(_HEXADECIMAL.search(text)) or any(map(is_random, _RUN.findall(text)))


def is_random(run: str) -> bool:
    """Whether a run of letters and digits falls into many short pieces."""
    pieces = len(_PIECE.findall(run))
    return pieces >= _MIN_PIECES and len(run) <= _WORD_LENGTH * pieces
