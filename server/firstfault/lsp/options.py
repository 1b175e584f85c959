"""The editor's settings, as they come with `initialize` and with each change. The other side is settings.ts."""

from collections.abc import Callable
from pathlib import Path

from firstfault.api.session import EditorSettings, unknown_rules
from firstfault.lsp.documents import path_of


def editor_settings(
    options: dict[str, object], complain: Callable[[str, Path | None], None]
) -> dict[Path | None, EditorSettings]:
    """Returns the settings of each folder, and under None those of other files. `complain` gets wrong rule names."""
    given: dict[Path | None, dict[str, object]] = {None: options}
    for folder in folders if isinstance(folders := options.get("folders"), list) else []:
        if isinstance(folder, dict) and (path := path_of(str(folder.get("uri")))):
            given[path] = folder
    settings = {}
    for path, values in given.items():
        names = list(map(str, ignore)) if isinstance(ignore := values.get("ignore"), list) else []
        unknown = unknown_rules(names)
        for cause in unknown.values():
            complain(cause, path)
        settings[path] = EditorSettings(
            assume_fp16=values.get("assumeFp16") is True,
            ignore=tuple(name for name in names if name not in unknown),
            checks_whole_project=values.get("checkWholeProject") is True,
            python=Path(python) if isinstance(python := values.get("trainingPython"), str) else None,
        )
    return settings
