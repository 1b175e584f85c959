"""A project's `[tool.firstfault]` table, which means the same in the editor and on the command line."""

import difflib
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError

from firstfault_engine.decoding import decode
from firstfault_engine.errors import SettingsError
from firstfault_engine.model.base import Model
from firstfault_engine.toml import parse_toml

_RULE_NAMES = 'a list of rules, such as ["layernorm-half"]'
_EXPECTED = {
    "select": _RULE_NAMES,
    "ignore": _RULE_NAMES,
    "exclude": 'a list of patterns, such as ["third_party/"]',
    "per-file-ignores": 'a table, such as {"tests/*" = ["layernorm-half"]}',
    "assume-fp16": "true or false",
    "catalogue": 'a list of paths, such as ["failures"]',
}
_SHOWN_CHARACTERS = 40  # of a wrong value
_TOML_PLACE = re.compile(r" \(at (?:line (\d+), column \d+|end of document)\)$")

Mistake = tuple[str, str]  # its cause, and the word that marks its line


class Settings(Model):
    select: list[str] | None = None  # None selects every rule
    ignore: list[str] = []
    exclude: list[str] = []  # .gitignore-style patterns, relative to the project
    per_file_ignores: dict[str, list[str]] = Field(default={}, alias="per-file-ignores")
    assume_fp16: bool = Field(default=False, alias="assume-fp16")
    catalogue: list[str] = []  # folders or files of the project's own failure entries


def find_project(path: Path) -> Path | None:
    """The nearest folder at or above `path` that has a pyproject.toml or .git."""
    path = path.absolute()
    for folder in (path, *path.parents):
        if (folder / "pyproject.toml").is_file() or (folder / ".git").exists():
            return folder
    return None


def load_settings(project: Path, rules: Collection[str] | None = None) -> Settings:
    """Returns the project's settings. Raises SettingsError for the first one that is wrong."""
    settings, errors = read_settings(project, rules)
    if errors:
        raise errors[0]
    return settings


def read_settings(project: Path, rules: Collection[str] | None = None) -> tuple[Settings, list[SettingsError]]:
    """Returns the settings that are right, and an error for each of the others. Lint's are checked against `rules`."""
    path, text = project / "pyproject.toml", ""
    if not path.is_file():
        return Settings(), []
    try:
        text = decode(path.read_bytes(), "strict")
        tools = parse_toml(text).get("tool")
    except OSError as error:
        return Settings(), [SettingsError(f"the settings cannot be read: {error.strerror}", path, 1)]
    except ValueError as error:
        if text and "firstfault" not in text:  # none of it is ours
            return Settings(), []
        place = _TOML_PLACE.search(str(error))
        line = int(place[1] or text.rstrip().count("\n") + 1) if place else 1
        return Settings(), [SettingsError(f"not valid TOML: {_TOML_PLACE.sub('', str(error))}", path, line)]
    table, mistakes = _right_part(tools if isinstance(tools, dict) else {})
    settings = Settings.model_validate(table)
    if rules is not None:
        mistakes += [*_drop_unknown_rules(settings, rules), *_drop_invalid_patterns(settings)]
    return settings, [SettingsError(cause, path, _line_of(word, text)) for cause, word in mistakes]


def no_such(kind: str, name: str, known: Collection[str]) -> str:
    """Returns the words for a name that does not exist, with the likeliest spelling."""
    close = difflib.get_close_matches(name.lower(), known, n=1)
    advice = f"did you mean {close[0]}?" if close else f"the {kind}s are {', '.join(known)}"
    return f"there is no {kind} {name!r}; {advice}"


def _right_part(tools: dict[str, Any]) -> tuple[dict[str, Any], list[Mistake]]:
    if "firstfault" not in tools:
        alike = difflib.get_close_matches("firstfault", tools, n=1, cutoff=0.8)
        return {}, [(f"nothing reads [tool.{name}]; did you mean [tool.firstfault]?", name) for name in alike]
    if not isinstance(tools["firstfault"], dict):
        return {}, [("tool.firstfault must be a table, under the heading [tool.firstfault]", "firstfault")]
    table, mistakes = {}, []
    for key, value in tools["firstfault"].items():
        name = key.replace("_", "-") if key in Settings.model_fields else key
        if name not in _EXPECTED:
            mistakes.append((no_such("setting", key, _EXPECTED), key))
            continue
        try:
            Settings.model_validate({name: value})
        except ValidationError:
            shown = json.dumps(value, default=str, ensure_ascii=False)
            shown = shown if len(shown) <= _SHOWN_CHARACTERS else f"{shown[:_SHOWN_CHARACTERS]}…"
            mistakes.append((f"the setting {key} must be {_EXPECTED[name]}, not {shown}", key))
        else:
            table[name] = value
    return table, mistakes


def _drop_unknown_rules(settings: Settings, rules: Collection[str]) -> Iterator[Mistake]:
    for names in (settings.select or [], settings.ignore, *settings.per_file_ignores.values()):
        unknown = [name for name in names if name not in rules]
        names[:] = [name for name in names if name in rules]
        if unknown and names is settings.select:
            settings.select = None  # or a typing slip would turn off the very rule that was asked for
        yield from ((no_such("rule", name, rules), name) for name in unknown)


def _drop_invalid_patterns(settings: Settings) -> Iterator[Mistake]:
    for pattern in dict.fromkeys([*settings.exclude, *settings.per_file_ignores]):
        from pathspec import GitIgnoreSpec

        try:
            GitIgnoreSpec.from_lines([pattern])
        except ValueError:
            settings.exclude = [other for other in settings.exclude if other != pattern]
            settings.per_file_ignores.pop(pattern, None)
            yield f"{pattern!r} is not a valid file pattern; they are written as in .gitignore", pattern


def _line_of(word: str, text: str) -> int:
    """The first line that has the word, from our table on, or else our table's line. A TOML parser keeps no places."""
    lines = [line.partition("#")[0] for line in text.split("\n")]
    start = next((i for i, line in enumerate(lines) if re.search(r"tool\W+firstfault|^\s*firstfault\b", line)), 0)
    whole = re.compile(rf"(?<![\w-]){re.escape(word)}(?![\w-])")
    return 1 + next((i for i in range(start, len(lines)) if whole.search(lines[i])), start)
