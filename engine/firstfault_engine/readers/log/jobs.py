"""Tells the files of different jobs apart: by a scheduler's job numbers, or by a launcher's or tracker's folders."""

from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.model.job_log import JobLog
from firstfault_engine.model.lines import Line, file_name
from firstfault_engine.model.ranks import launch_folder
from firstfault_engine.model.timeline import STEPS_ALONE

SECONDS_TO_COPY = 2  # the files of a copied folder have new times, this close together
SECONDS_TO_START = 10  # between the ranks of one job

_TRACKED_RUN = lazy_pattern(r"\brun-(\d{8}_\d{6})-\w+")
_JOB_NUMBER = lazy_pattern(
    r"slurm-(\d{1,12}(?:_\d{1,9})?)\.|\.[oe](\d{3,12})$|[-_.](\d{5,12})\.(?:out|err)$"
    r"|^(\d{1,12}(?:_\d{1,9})?)_\d{1,7}_log\.(?:out|err)$"
)
_NUMBERED_PROCESS = lazy_pattern(r"(?i)worker|rank|pid|node|nccl")


class _Launch:
    """One node's launcher, or all those of one job."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.sources: list[str] = []
        self.lines: list[Line] = []
        self.ranks: set[int] = set()
        self.modified: list[float] = []  # when each file last changed
        self.started: float | None = None  # when a file that stayed empty was made

    @property
    def run_id(self) -> str:
        """All nodes of a job share it. The launcher adds eight random characters."""
        name = self.folder.rstrip("/").rpartition("/")[2]
        return name[:-9] if name[-9:-8] == "_" else ""

    @property
    def times(self) -> list[float]:
        """Those with a year, if any has one. A C++ logger prints none, so its times compare only with its own."""
        timed = [(line.seconds, line.time.startswith("20")) for line in self.lines if line.seconds and line.time]
        return [seconds for seconds, has_year in timed if has_year] or [seconds for seconds, _ in timed]

    @property
    def last_step(self) -> int | None:
        return max((line.step for line in self.lines if line.step is not None), default=None)

    @property
    def has_raised(self) -> bool:
        return any("Traceback (most" in line.text for line in self.lines)

    def is_before(self, other: "_Launch") -> bool:
        """Whether `other` is a later job's. The nodes of one job have other ranks, and work at the same time."""
        if self.run_id != other.run_id or self.ranks & other.ranks:
            return True
        if self.ranks and other.ranks:
            return False
        if self.times and other.times and max(self.times) < min(other.times):
            return True
        if other.last_step is None:
            return False
        if other.started and other.started > max(self.modified, default=other.started) + SECONDS_TO_COPY:
            return True
        return self.last_step is not None and abs(other.last_step - self.last_step) > STEPS_ALONE


def split_jobs(job: JobLog) -> list[tuple[str, list[str]]]:
    """Each job's name and files, the oldest first. Files that name no job are taken for the newest one's."""
    splits = (_by_number(job.sources), _by_launch(job), _by_start_time(job.sources))
    jobs = next((each for each in splits if len(each) > 1), [("", job.sources)])
    earlier = {source for _, sources in jobs[:-1] for source in sources}
    return [*jobs[:-1], (jobs[-1][0], [source for source in job.sources if source not in earlier])]


def _by_number(sources: list[str]) -> list[tuple[str, list[str]]]:
    jobs: dict[str, list[str]] = {}
    for source in sources:
        name = file_name(source)
        if (found := _JOB_NUMBER.search(name)) and not (found[3] and _NUMBERED_PROCESS.search(name)):
            jobs.setdefault(found[found.lastindex or 0], []).append(source)
    return [(f"job {number}", jobs[number]) for number in sorted(jobs, key=lambda text: [*map(int, text.split("_"))])]


def _by_launch(job: JobLog) -> list[tuple[str, list[str]]]:
    by_folder: dict[str, _Launch] = {}
    folders = {source: folder for source in job.sources if (folder := launch_folder(source))}
    if len(set(folders.values())) < 2:
        return []
    lines: dict[str, list[Line]] = {}
    for line in job.lines:
        lines.setdefault(line.source, []).append(line)
    for source, folder in folders.items():
        launch = by_folder.setdefault(folder, _Launch(folder))
        launch.sources.append(source)
        launch.lines += lines.get(source, [])
        launch.ranks |= {line.rank for line in lines.get(source, []) if line.rank is not None}
        launch.modified.append(job.modified.get(source, 0))
        launch.started = launch.started if source in lines else job.modified.get(source)
    jobs: list[_Launch] = []
    for launch in _oldest_first(list(by_folder.values())):
        if not jobs or jobs[-1].is_before(launch):
            jobs.append(launch)
        else:
            jobs[-1].sources += launch.sources
            jobs[-1].lines += launch.lines
            jobs[-1].ranks |= launch.ranks
            jobs[-1].modified += launch.modified
    return [(launch.folder.rstrip("/"), launch.sources) for launch in jobs]


def _oldest_first(launches: list[_Launch]) -> list[_Launch]:
    """By their clocks, else by their files. Where neither tells, one that failed is taken for the newest."""
    if all(launch.times for launch in launches):
        return sorted(launches, key=lambda launch: min(launch.times))
    ends = [max(launch.modified) for launch in launches]
    is_copy = max(ends) - min(ends) < SECONDS_TO_COPY
    return sorted(launches, key=lambda launch: launch.has_raised if is_copy else max(launch.modified))


def _by_start_time(sources: list[str]) -> list[tuple[str, list[str]]]:
    """A tracker names a run's folder after its start. The ranks of one job may each make one, at the same time."""
    started = sorted((found[1], found[0], source) for source in sources if (found := _TRACKED_RUN.search(source)))
    jobs: list[tuple[str, list[str]]] = []
    last = None
    for stamp, folder, source in started:
        day, seconds = stamp[:8], int(stamp[9:11]) * 3600 + int(stamp[11:13]) * 60 + int(stamp[13:])
        if last is None or day != last[0] or seconds - last[1] > SECONDS_TO_START:
            jobs.append((folder, []))
        jobs[-1][1].append(source)
        last = day, seconds
    return jobs
