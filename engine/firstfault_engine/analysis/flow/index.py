"""Keeps the recordings of all of a project's entry points up to date as its files change."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import groupby, takewhile
from pathlib import Path
from typing import NamedTuple

from firstfault_engine.analysis.discovery import SOURCE_SUFFIXES
from firstfault_engine.analysis.flow.core.cooperative import Pause, in_turns, never_pause
from firstfault_engine.analysis.flow.core.recording import EntryPoint, Recording
from firstfault_engine.analysis.flow.entry_points import (
    definitions_at,
    entry_points,
    may_bring_fp16,
    names_that_may_bring_fp16,
)
from firstfault_engine.analysis.flow.interpreter import follow
from firstfault_engine.analysis.forking import in_processes
from firstfault_engine.analysis.gc_tuning import collect_what_is_new
from firstfault_engine.analysis.imports import module_name, names_imported_in
from firstfault_engine.analysis.inputs import note_unrepeatable
from firstfault_engine.analysis.layout import is_demonstration, is_test, side_folder
from firstfault_engine.analysis.module import Module
from firstfault_engine.analysis.text_edits import is_installed
from firstfault_engine.analysis.workspace import Workspace
from firstfault_engine.errors import InputError, OnFailure

MAX_FILES = 200_000  # looked at in one project
MAX_STEPS_OF_A_TEST_FILE = 100_000  # its further tests mostly build the same models again
MAX_STEPS_WHILE_TYPING = 30_000  # spent on other files' entry points before a file is linted; the rest wait


class _Run(NamedTuple):
    """An entry point that is being followed."""

    recording: Recording
    turns: Iterator[None]
    may_have_missed_fp16: bool  # if it ends early, even without having met any


class Index:
    def __init__(self, workspace: Workspace, on_failure: OnFailure) -> None:
        self.failures: dict[Path, str] = {}  # what could not be followed, by the file that it starts in
        self._on_failure = on_failure
        self._workspace = workspace
        self._walk: Iterator[None] | None = self._walk_project()
        self._unplanned: dict[Path, None] = {}
        self._edited: dict[Path, None] = {}
        self._entries: dict[Path, list[EntryPoint]] = {}
        self._pending: dict[EntryPoint, None] = {}
        self._recordings: dict[EntryPoint, Recording] = {}
        self._readers: defaultdict[Path, dict[EntryPoint, None]] = defaultdict(
            dict
        )  # also those that wait to run again
        self._runs: dict[EntryPoint, _Run] = {}  # pending entry points that have paused
        self._spent: Counter[Path] = Counter()  # steps of catching up for each file, since the last change
        self._losing: dict[EntryPoint, Recording] = {}  # the recordings that lose sight of a model in 16 bits
        self._sources: dict[Path, tuple[str, set[str]]] = {}  # a file's name, and those in it that may bring 16 bits
        self._source_names: Counter[str] = Counter()  # those of all files
        self._callers: Counter[EntryPoint] = Counter()  # how many other recordings reach each function

    def steps(self, are_short: bool) -> Iterator[None]:
        """Does the outstanding work, a little at a time. Files may change between two steps."""
        while self._walk or self._unplanned or self._pending:
            if self._walk:
                if next(self._walk, self) is self:
                    self._walk = None
            elif self._pending:  # before the next file is planned, while this one's tree is still in memory
                self._advance(next(iter(self._pending)), are_short)
            else:
                self._plan(next(iter(self._unplanned)))
            yield

    def steps_for_all(self, paths: Collection[Path], processes: int = 1) -> Iterator[None]:
        """Does the work that bears on these files. Of a project that imports none of them, that is none."""
        yield from self._walk or ()  # first, since a walk drops a named file that git ignores
        self._walk = None
        postponed = dict.fromkeys(self._out_of_reach(paths))
        self._unplanned = {path: None for path in self._unplanned if path not in postponed}
        self.include(paths)
        if processes > 1:
            yield from self._steps_in_processes(processes)
        yield from self.steps(are_short=False)
        self._unplanned |= postponed

    @property
    def has_paused(self) -> bool:
        """Whether an entry point has been left half followed."""
        return bool(self._runs)

    def leave_out_project(self) -> None:
        """Limits the entry points, from now on, to the files that are included one by one."""
        self._walk = None

    def include(self, paths: Iterable[Path]) -> None:
        new = [path for path in paths if path not in self._workspace.files]
        for path in new:
            self._workspace.add(path)
            if path.suffix in SOURCE_SUFFIXES or self._workspace.is_unsaved(path):
                self._unplanned[path] = None
        if new and (self._recordings or self._runs):
            names = set(map(module_name, new))
            has_settings = any(path.suffix not in SOURCE_SUFFIXES for path in new)
            self._drop_if(
                lambda recording: recording.imported & names or (has_settings and recording.reads_configuration)
            )

    def changed(self, path: Path) -> None:
        if path.name == ".gitignore" or not (self._workspace.is_unsaved(path) or self._is_known_file(path)):
            self._walk = self._walk_project()  # it has come or gone, and only a walk tells whether it is ignored
        self._spent.clear()
        self._drop_what_read(path)
        if (
            path in self._entries
            or self._workspace.is_unsaved(path)
            or (path in self._workspace.files and path.suffix in SOURCE_SUFFIXES)
        ):
            self._unplanned[path] = self._edited[path] = None

    def drop_all(self) -> None:
        """Has every entry point followed again."""
        self._drop_if(lambda _: True)

    def steps_for(self, path: Path, are_short: bool) -> Iterator[None]:
        """Brings up to date what bears on one file: the entry points in it, in edited files, and that reached it."""
        self.include([path])
        for file in [*self._edited, path]:
            if file in self._unplanned or file not in self._entries:
                self._plan(file)
                yield
        others = [entry for file in self._edited if file != path for entry in self._entries.get(file, ())]
        others += [entry for entry in self._readers.get(path, ()) if entry.path != path]
        for entry in others:
            while entry in self._pending and self._spent[path] < MAX_STEPS_WHILE_TYPING:
                self._spent[path] += self._advance(entry, are_short)
                yield
        for entry in self._entries[path]:
            while entry in self._pending:
                self._advance(entry, are_short)
                yield
        self._edited = {f: None for f in self._edited if any(e in self._pending for e in self._entries.get(f, ()))}

    def recordings_through(self, path: Path) -> list[Recording]:
        """Returns the recordings that read a file, but for those that start at a function with a real caller."""
        return list(self.entries_through(path).values())

    def entries_through(self, path: Path) -> dict[EntryPoint, Recording]:
        """Returns those of `recordings_through` by their entry points."""
        entries = sorted(self._readers.get(path, ()))
        return {
            entry: self._recordings[entry]
            for entry in entries
            if entry in self._recordings and not self._callers[entry]
        }

    def imports_a_source_of_16_bits(self, module: Module) -> bool:
        """Whether a file imports a constant, function or class that may bring in 16 bits, by name or with its file."""
        imported = names_imported_in(module.text)
        in_files = (name for home, names in self._sources.values() if home in imported for name in names)
        return any(map(self._source_names.get, imported)) or any(name in module.text for name in in_files)

    def runs_with_unseen_models(self) -> dict[EntryPoint, Recording]:
        """Returns the recordings in which 16 bits run a model that is out of view, the scripts' first."""
        entries = sorted((entry for entry in self._losing if not self._callers[entry]), key=lambda e: (e.line > 0, e))
        return {entry: self._losing[entry] for entry in entries}

    def _steps_in_processes(self, processes: int) -> Iterator[None]:
        """Has entry points followed ahead of their turn, and then takes or drops each run as `steps` would."""
        start = time.process_time()
        for path in list(self._unplanned):
            self._plan(path)
            yield
        files = [list(entries) for _, entries in groupby(self._pending, key=lambda entry: entry.path)]
        uncalled = ([entry for entry in entries if not self._callers[entry]] for entries in files)
        for number, runs in enumerate(in_processes(self._follow_ahead, uncalled, processes, start)):
            for entry in files[number]:
                if entry in runs and self._is_needed(entry):
                    self._runs[entry] = _Run(runs[entry][0], iter(()), runs[entry][1])
                self._advance(entry, may_pause=False)
            yield

    def _follow_ahead(self, entries: list[EntryPoint]) -> dict[EntryPoint, tuple[Recording, bool]]:
        """Returns the runs of those entry points that no earlier one reaches, with their `may_have_missed_fp16`."""
        runs: dict[EntryPoint, tuple[Recording, bool]] = {}
        for entry in entries:
            earlier = [recording for recording, _ in runs.values()]
            is_needed = not any(entry in each.reached for each in earlier) and not self._are_enough(entry, earlier)
            with suppress(Exception):  # `_advance` meets it again, and reports it
                if is_needed and (run := self._start(entry, may_pause=False)):
                    next(run.turns, None)
                    runs[entry] = run.recording, run.may_have_missed_fp16
                    collect_what_is_new()
        return runs

    def _is_needed(self, entry: EntryPoint) -> bool:
        earlier = takewhile(lambda each: each != entry, self._entries.get(entry.path, ()))
        return not (self._callers[entry] or self._are_enough(entry, filter(None, map(self._recordings.get, earlier))))

    def _are_enough(self, entry: EntryPoint, earlier: Iterable[Recording]) -> bool:
        """Whether it is a test, and the earlier ones of its file have taken all the steps that the file gets."""
        is_of_test = is_test(entry.path, self._workspace.project)
        return is_of_test and sum(each.steps for each in earlier) > MAX_STEPS_OF_A_TEST_FILE

    def _out_of_reach(self, paths: Collection[Path]) -> list[Path]:
        """Returns the waiting files that import none of these, even through others.

        Where the project's own code is named, only tests count: any other run may be of a model out of view. For a
        named example, so do the other examples.
        """
        workspace, project = self._workspace, self._workspace.project
        others = {path: None for path in self._unplanned if path not in paths}
        sides = {
            side_folder(path, project) for path in paths if path.is_relative_to(project) and not is_installed(path)
        }
        spared = {
            path
            for path in others
            if not sides
            or is_test(path, project)
            or (None not in sides and side_folder(path, project) not in {None, *sides})
        }
        if not spared:
            return []
        names = set()
        for path in {path.parent if self._is_in_package(path) else path for path in paths}:
            while self._is_in_package(path) and path != path.parent:
                path = path.parent
            names.add(path.stem)
        return [path for path in workspace.imports.unable_to_load(names, others) if path in spared]

    def _is_known_file(self, path: Path) -> bool:
        return path in self._workspace.files and path.is_file()

    def _walk_project(self) -> Iterator[None]:
        seen: set[Path] = set()
        for files in self._workspace.walk(self._workspace.project):
            seen.update(files)
            self.include(files)
            if len(seen) > MAX_FILES:
                self.failures[self._workspace.project] = f"has more than {MAX_FILES:,} files; the rest were not read"
                return
            yield
        for path in [path for path in self._workspace.files if path not in seen]:
            if not self._workspace.is_unsaved(path) and (
                path.is_relative_to(self._workspace.project) or not path.exists()
            ):
                self._drop_what_read(path)
                self._unplanned.pop(path, None)
                self._replace_entries(path, [])
                self._workspace.remove(path)
        # Most fp16 starts in a script near the top, and an editor is waiting to hear of it.
        promise = {}
        for path in list(self._unplanned):
            promise[path] = self._is_in_package(path), len(path.parts)
            yield
        self._unplanned = dict.fromkeys(sorted(self._unplanned, key=lambda path: promise.get(path, ())))

    def _plan(self, path: Path) -> None:
        self._unplanned.pop(path, None)
        self.failures.pop(path, None)
        workspace = self._workspace
        try:
            text = "\n".join(workspace.texts(path).values())
        except InputError:
            text = ""
        is_script = self._is_script(path, text) and not is_test(path, workspace.project)  # one in fp32 proves nothing
        module = workspace.last_good_module(path) if text and (is_script or may_bring_fp16(text)) else None
        found = entry_points(module, is_script) if module else []
        self._source_names.subtract(self._sources.pop(path, ("", ()))[1])
        if module and (names := names_that_may_bring_fp16(module)):
            self._sources[path] = module_name(path), names
            self._source_names.update(names)
        self._replace_entries(
            path, [EntryPoint(path, definitions[-1].lineno if definitions else 0) for definitions in found]
        )

    def _is_script(self, path: Path, text: str) -> bool:
        return path.suffix != ".py" or "__main__" in text or not self._is_in_package(path)

    def _is_in_package(self, path: Path) -> bool:
        return self._workspace.module_in(path.parent, "__init__") is not None

    def _replace_entries(self, path: Path, entries: list[EntryPoint]) -> None:
        for entry in self._entries.get(path, ()):
            self._drop(entry)
            self._pending.pop(entry, None)
        self._entries[path] = entries
        self._pending |= dict.fromkeys(entries)

    def _advance(self, entry: EntryPoint, may_pause: bool) -> int:
        """Follows an entry point up to its next pause. Gives the steps that it took in all, once it has ended."""
        run = self._runs.pop(entry, None) or self._start(entry, may_pause)
        try:
            if run and next(run.turns, self) is not self:
                self._runs[entry] = run
                return 0
        except Exception as error:  # a fault of ours must cost no more than this entry point
            note_unrepeatable()
            self.failures[entry.path] = f"fp16 could not be followed from line {entry.line or 1}: {error!r}"
            self._on_failure(entry.path, self.failures[entry.path], error)
            run = None
        del self._pending[entry]
        if run is None:
            return 0
        recording = run.recording
        if not recording.is_complete and (recording.sources or run.may_have_missed_fp16):
            start = entry.line or 1
            self.failures[entry.path] = f"fp16 was followed only part of the way from line {start}: too much code"
        self._recordings[entry] = recording
        if recording.unseen_models:
            self._losing[entry] = recording
        self._callers.update(self._stands_for(entry, recording))
        for path in recording.read:
            self._readers[path][entry] = None
        return recording.steps

    def _stands_for(self, entry: EntryPoint, recording: Recording) -> set[EntryPoint]:
        """Returns the functions that a run makes needless as entry points. An example without fp16 rules none out."""
        project, reached = self._workspace.project, recording.reached - {entry}
        if recording.sources or not is_demonstration(entry.path, project):
            return reached
        return {callee for callee in reached if is_demonstration(callee.path, project)}

    def _start(self, entry: EntryPoint, may_pause: bool) -> _Run | None:
        if not self._is_needed(entry):
            return None
        module = self._workspace.last_good_module(entry.path)
        definitions = definitions_at(module, entry.line) if module else None
        if module is None or definitions is None:
            return None
        is_script, recording = self._is_script(entry.path, module.text), Recording(read={entry.path})
        work = partial(follow, self._workspace, module, definitions, is_script, recording)
        return _Run(recording, in_turns(work) if may_pause else _at_once(work), is_script and module.mentions_torch)

    def _drop_what_read(self, path: Path) -> None:
        if path.suffix not in SOURCE_SUFFIXES:
            self._drop_if(lambda recording: recording.reads_configuration)
        self._abandon_if(lambda recording: path in recording.read)
        readers = self._readers.get(path, {})
        for entry in list(readers):
            self._drop(entry)
            if entry not in self._pending:
                del readers[entry]

    def _drop_if(self, is_stale: Callable[[Recording], object]) -> None:
        self._abandon_if(is_stale)
        for entry in [entry for entry, recording in self._recordings.items() if is_stale(recording)]:
            self._drop(entry)

    def _abandon_if(self, is_stale: Callable[[Recording], object]) -> None:
        self._runs = {entry: run for entry, run in self._runs.items() if not is_stale(run.recording)}

    def _drop(self, entry: EntryPoint) -> None:
        self._runs.pop(entry, None)
        self._losing.pop(entry, None)
        if (recording := self._recordings.pop(entry, None)) is None:
            return
        self._pending[entry] = None
        for callee in self._stands_for(entry, recording):
            self._callers[callee] -= 1
            if not self._callers[callee]:
                del self._callers[callee]
                if callee not in self._recordings and callee in self._entries.get(callee.path, ()):
                    self._pending[callee] = None


def _at_once(work: Callable[[Pause], object]) -> Iterator[None]:
    work(never_pause)
    yield from ()
