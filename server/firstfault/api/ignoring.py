"""Builds the edit of a pyproject.toml that turns a rule off."""

from functools import lru_cache
from pathlib import Path

from firstfault_engine.analysis.reparsing import common_ends
from firstfault_engine.model.findings import TextEdit


@lru_cache(maxsize=16)  # the light bulb asks at each move of the cursor on a warning
def ignore_edit(path: Path, text: str, rule: str) -> TextEdit | None:
    """Adds the rule to `ignore`, and keeps the comments and the layout. None where that cannot be done."""
    import tomlkit
    from tomlkit.exceptions import TOMLKitError

    newline = "\r\n" if "\r\n" in text else "\n"
    plain = text.replace("\r\n", "\n")
    try:
        document = tomlkit.parse(plain)
        tools = document.get("tool", {})
        if not isinstance(tools, dict):
            return None
        if "firstfault" not in tools:
            # At the end, where it parts no other table from the comment above that.
            gap = "\n" * (2 - len(plain) + len(plain.rstrip("\n"))) if plain else ""
            changed = f'{plain}{gap}[tool.firstfault]\nignore = ["{rule}"]\n'
        elif not isinstance(table := tools["firstfault"], dict) or not isinstance(table.get("ignore", []), list):
            return None
        else:
            if "ignore" in table:
                table["ignore"].append(rule)
            else:
                table["ignore"] = [rule]
            changed = tomlkit.dumps(document)
        if rule not in tomlkit.parse(changed).unwrap()["tool"]["firstfault"].get("ignore", ()):
            return None
    except (TOMLKitError, RecursionError):
        return None
    rest = iter(changed)
    if not all(character in rest for character in "".join(plain.split())):  # tomlkit gathers an array's tables
        return None
    changed = changed.replace("\n", newline)
    head, tail = common_ends(text, changed)
    return TextEdit(path=str(path), start=head, end=len(text) - tail, new_text=changed[head : len(changed) - tail])
