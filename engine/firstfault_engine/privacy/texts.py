"""Visits every text of a model, whatever its fields are, so that a new field is covered without being listed."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

Rewrite = Callable[[str, str], str | None]  # is given the name of a field, or a dictionary's key, and its text

_Model = TypeVar("_Model", bound=BaseModel)

# Identifiers and fixed vocabulary, which scripts rely on.
_VOCABULARY = frozenset({
    "id", "category", "confidence", "verdict", "state", "role", "comparison", "rule", "severity", "safety", "axis",
    "lint_rules", "references", "version",
})  # fmt: skip


def rewrite_texts(model: _Model, rewrite: Rewrite) -> _Model:
    """Changes the model in place, and returns it. Fields that are never written out, such as a fix's edits, stay."""
    for name, field in type(model).model_fields.items():
        if name not in _VOCABULARY and not field.exclude:
            old = getattr(model, name)
            if (new := _rewritten(name, old, rewrite)) != old:
                setattr(model, name, new)
    return model


def texts_of(model: BaseModel, field: str | None = None) -> list[str]:
    """Returns all of its texts, or those in the fields of one name."""
    texts: list[str] = []

    def collect(name: str, text: str) -> str:
        if field in (None, name):
            texts.append(text)
        return text

    rewrite_texts(model, collect)
    return texts


def _rewritten(name: str, value: Any, rewrite: Rewrite) -> Any:
    if isinstance(value, str):
        return rewrite(name, value)
    if isinstance(value, Path):
        return Path(rewrite(name, str(value)) or "")
    if isinstance(value, BaseModel):
        return rewrite_texts(value, rewrite)
    if isinstance(value, dict):
        return {_rewritten("", key, rewrite): _rewritten(key, item, rewrite) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_rewritten(name, item, rewrite) for item in value)
    return value
