"""Adds a run's saves: those of its log, checked against the disk, and those that only the disk shows."""

import os
import re
from contextlib import suppress
from pathlib import Path

from firstfault_engine.model.run import Run
from firstfault_engine.model.save import Save, SaveState
from firstfault_engine.model.timeline import words_of
from firstfault_engine.readers.checkpoints.log_lines import logged_saves
from firstfault_engine.readers.checkpoints.names import epoch_in, is_numbered, parts_of, step_in
from firstfault_engine.readers.files.folders import name_of

ZIP_ENDING_BYTES = 66_000  # its last record lies within these

_UNSAID_SUFFIXES = ("", ".pt", ".pth", ".ckpt")


def read_saves(run: Run) -> None:
    logged = logged_saves(run)
    if not logged and (start := run.profile.facts.get("setting.resume")) and step_in(start):
        logged = [Save(start, step_in(start), epoch_in(start), is_before_start=True)]
    folders: dict[Path, list[Path]] = {}
    for path in run.inputs.checkpoints or _in_output_folder(run):
        folders.setdefault(path.parent, []).append(path)
    places = {save: place for save in logged if (place := _place_on_disk(save, list(folders), run))}
    found = {path for path in places.values() if os.path.exists(path)}
    for save, path in places.items():
        if path not in found:
            # A folder such as /tmp is on every machine, so it is the job's only if one of its saves is there.
            is_relative = len(parts_of(save.path or "")) > 1 and not os.path.isabs(save.path or "")
            if (found or path.parent in folders or is_relative) and save.state in ("complete", "unfinished"):
                save.state = "absent"
        elif save.state != "overwritten" and (path.is_file() or is_numbered(path.name)):
            save.path, save.is_on_disk = name_of(path) if path.parent in folders else save.path, True
            if save.state != "failed" and (save.state != "unfinished" or _shows_its_end(path)):
                save.state = "complete" if _is_whole(path) else "unfinished"
                save.finish = None if _shows_its_end(path) else save.finish
            _add_contents(save, path, run)
    wanted = Path(run.profile.facts.get("setting.output_dir", "")).name
    numbered = {folder: [each for each in paths if is_numbered(each.name)] for folder, paths in folders.items()}
    own = [folder for folder in folders if numbered[folder] and (not wanted or wanted in folder.resolve().parts)]
    named = [folder for folder in own if any(path.parent == folder for path in found)]
    own = named or [folder for folder in own if wanted or _may_be_own(numbered[folder], logged, run)]
    # Where there are those of several runs, nothing tells which are this job's.
    on_disk = [_found(path, run) for path in numbered[own[0]] if path not in found] if len(own) == 1 else []
    # A save that the log names only by its step or its parent folder is gone if a later one is on disk.
    newest = max((save.step or 0 for save in on_disk), default=-1)
    run.saves = [*on_disk, *(save for save in logged if save in places or save.step is None or save.step > newest)]


def _may_be_own(paths: list[Path], logged: list[Save], run: Run) -> bool:
    """Whether a folder that the log does not name holds what this job would write: by its names, or its trainer."""
    told = (save.path for save in logged if save.path and not save.is_before_start and is_numbered(save.path))
    if forms := {words_of(parts_of(path)[-1].partition(".")[0]) for path in told}:
        return any(words_of(path.name.partition(".")[0]) in forms for path in paths)
    is_trainers = any(os.path.exists(path / "trainer_state.json") for path in paths)
    is_what_was_read = any(Path(source).parent.name in {path.name for path in paths} for source in run.inputs.sources)
    return not is_trainers or is_what_was_read or "checkpoints.saves_silently" in run.profile.facts


def _in_output_folder(run: Run) -> list[Path]:
    """The checkpoints in the folder that the job's settings name, where that lies beside its log."""
    facts = run.profile.facts
    name, prefix = facts.get("setting.output_dir"), facts.get("checkpoints.prefix")
    if name and prefix and not os.path.isabs(name) and not name.startswith("\\"):
        for folder in dict.fromkeys(Path(source).parent / name for source in run.inputs.modified):
            with suppress(OSError, ValueError):
                found = sorted(folder / each for each in os.listdir(folder) if each.startswith(prefix))
                facts["checkpoints.folder_was_seen"] = "true"
                return found
    return []


def _place_on_disk(save: Save, folders: list[Path], run: Run) -> Path | None:
    """Where it would be: in a folder that was given, or where its path leads from the log's folder."""
    if save.line is None or save.path is None or save.path.startswith(("//", "\\\\")) or "://" in save.path:
        return None
    *parents, name = parts_of(save.path)
    if name.isalpha() and save.step is not None:  # the folder of them all
        return None
    alike = [folder for folder in folders if parents and folder.name == parents[-1]]
    beside = Path(os.path.dirname(save.line.source), save.path) if save.line.source in run.inputs.modified else None
    if beside and os.path.isdir(beside.parent) and (beside.parent in alike or len(alike) != 1):
        return next(filter(os.path.exists, (Path(f"{beside}{suffix}") for suffix in _UNSAID_SUFFIXES)), beside)
    return alike[0] / name if len(alike) == 1 else None


def _found(path: Path, run: Run) -> Save:
    state: SaveState = "complete" if _is_whole(path) else "unfinished"
    save = Save(name_of(path), step_in(path.name), epoch_in(path.name), None, state, is_on_disk=True)
    _add_contents(save, path, run)
    return save


def _add_contents(save: Save, path: Path, run: Run) -> None:
    save.has_trainer_state = os.path.exists(path / "trainer_state.json")
    for contents in run.checkpoints:
        if os.path.abspath(path) in map(os.path.abspath, (contents.path, *contents.files)):
            save.contents = contents
            if contents.is_spoilt and save.state != "failed":
                save.state = "not-finite" if contents.not_finite else "unfinished"


def _shows_its_end(path: Path) -> bool:
    """Whether being whole on disk proves that it was finished. A folder of unknown layout may lack a file."""
    return path.is_file() or (path / "trainer_state.json").exists() or (path / ".metadata").exists()


def _is_whole(path: Path) -> bool:
    """By what each framework writes last."""
    with suppress(OSError, ValueError):
        if not path.is_dir():
            return path.is_file() and _is_whole_file(path)
        names = os.listdir(path)
        if path.name.startswith("checkpoint-") and not any(name.startswith("random_states") for name in names):
            return (path / "trainer_state.json").read_bytes().rstrip().endswith(b"}")
        if any(name.endswith(".distcp") for name in names):
            return ".metadata" in names
        for tracker in (path.parent / "latest_checkpointed_iteration.txt", path.parent / "latest"):
            if tracker.is_file() and (latest := re.search(r"\d{1,12}", tracker.read_text()[:100])):
                return (step_in(path.name) or 0) <= int(latest[0])
        return bool(names) and all(_is_whole_file(path / name) for name in names if (path / name).is_file())
    return False


def _is_whole_file(path: Path) -> bool:
    """`torch.save` writes a zip archive, which ends with its directory."""
    with path.open("rb") as file:
        start = file.read(4)
        file.seek(max(path.stat().st_size - ZIP_ENDING_BYTES, 0))
        return b"PK\x05\x06" in file.read() if start == b"PK\x03\x04" else bool(start)
