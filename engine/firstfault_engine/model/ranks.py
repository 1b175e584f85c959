"""Which rank wrote a line, and how a job's ranks lie on its nodes."""

import re
from collections.abc import Collection, Iterable, Mapping

from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.model.lines import Line

MAX_WORLD_SIZE = 1_000_000  # a larger number in a log is not a count of ranks
USUAL_NODE_SIZE = 4  # or a multiple of it
MAX_LISTED_SPANS = 12

_NAMED_RANK = lazy_pattern(r"(?<![a-z_])(?<!local )(?<!node )(?:global_)?rank[ =:_]{0,2}(\d{1,7})\b", re.IGNORECASE)
_IDENTITY = lazy_pattern(r"(?i)(?:rank|pid|process|worker|device|gpu|seed|port|task)[ =:_]{0,2}\d+(?:/\d+)?")

NodeKey = tuple[str, int | None, str | None]


class RankMap:
    """All ranks are global ones. None in a table means that the log ties that key to several values."""

    def __init__(self) -> None:
        self.world_size = 0
        self.is_size_known = False  # stated, and not just the highest rank seen
        self.per_node = 0
        self.may_span_nodes = False
        self.is_one_node = False
        self.tasks_are_ranks = True  # Slurm's tasks; otherwise each is a node
        self.spawned = 0  # workers that a parent process is seen to have had
        self.filed: set[int] = set()  # ranks that a file is named after, an empty one too
        self.offsets: dict[NodeKey, int | None] = {}  # each node's first rank
        self.by_pid: dict[tuple[str | None, int], int | None] = {}  # by host and process id
        self.by_bus: dict[int, int | None] = {}  # by its GPU's PCI address
        self.by_source: dict[str, int] = {}
        self.by_line: dict[Line, int] = {}  # where a line's own words give its writer
        self.hosts: dict[int, str] = {}
        self.spans: dict[str, range] = {}  # from the lowest rank in each file to the highest
        self.launcher_lines: set[Line] = set()  # written by a launcher or scheduler, and by no rank

    def rank_of(self, line: Line) -> int | None:
        """The rank that wrote `line`, if the log allows it to be known."""
        if line.rank is not None:
            return line.rank
        if line.local_rank is not None:
            return self.global_rank(line.local_rank, line)
        if line.pid is not None and (rank := self.rank_of_pid(line.pid, line.host)) is not None:
            return rank
        if line.task is not None and self.tasks_are_ranks and line not in self.launcher_lines:
            return line.task
        return self.by_line.get(line, self.by_source.get(line.source))

    def speaker_of(self, line: Line) -> int | None:
        """The rank that wrote `line`, or else the one that it names."""
        rank = self.rank_of(line)
        return named_rank(line.text) if rank is None else rank

    def may_have_written(self, rank: int, line: Line) -> bool:
        """False if the file of `line` is one node's, and `rank` lies among the ranks of another's."""
        own = self.spans.get(line.source)
        apart = (span for span in self.spans.values() if own and (span.stop <= own.start or own.stop <= span.start))
        return not any(rank in span for span in apart)

    def global_rank(self, local_rank: int, near: Line) -> int | None:
        """The global rank of a local one on the node that wrote `near`."""
        offset = self.offsets.get(node_key(near))
        if offset is not None:
            return offset + local_rank
        if near.task is not None and not self.tasks_are_ranks and self.per_node:
            return near.task * self.per_node + local_rank if self._are_nodes_in_order() else None
        return local_rank if self.is_one_node else None

    def named_by(self, groups: Mapping[str, str], near: Line) -> tuple[int | None, int | None]:
        """The global and local rank of the process that a launcher names by `rank`, `local_rank`, `index` or `pid`."""
        local = groups.get("local_rank") or groups.get("index")
        local_rank = int(local) if local else None
        if "rank" in groups:
            return int(groups["rank"]), local_rank
        if local_rank is None:
            return self.rank_of_pid(int(groups["pid"]), None) if "pid" in groups else None, None
        rank = self.global_rank(local_rank, near)
        # A script that starts its own workers is taken to run on one node, unless something shows another.
        return local_rank if rank is None and "index" in groups and not self.may_span_nodes else rank, local_rank

    def rank_of_task(self, task: int) -> int | None:
        return task if self.tasks_are_ranks and (self.world_size > 1 or task > 0) else None

    def rank_of_pid(self, pid: int, host: str | None) -> int | None:
        rank = self.by_pid.get((host, pid))
        return self.by_pid.get((None, pid)) if rank is None else rank

    def rank_of_gpu(self, bus_id: str) -> int | None:
        """The rank that used a GPU, by its hexadecimal PCI address, if no other node has one at that address."""
        return self.by_bus.get(int(bus_id, 16))

    def host_of(self, rank: int | None) -> str | None:
        return None if rank is None else self.hosts.get(rank)

    def node_of(self, rank: int) -> range | None:
        """The ranks of its node, in a job of several nodes whose size is known."""
        size = self.per_node
        return range(rank - rank % size, rank - rank % size + size) if 1 < size < self.world_size else None

    def may_open_a_node(self, rank: int) -> bool:
        """Whether it seems to be the last rank only because it is the one that logs on its node."""
        size = self.per_node or USUAL_NODE_SIZE
        return not self.is_size_known and rank == self.world_size - 1 and size % 2 == 0 and rank % size == 0

    def _are_nodes_in_order(self) -> bool:
        """Whether each node whose ranks are known has those that its task number gives."""
        known = [(task, offset) for (_, task, _), offset in self.offsets.items() if task is not None]
        return bool(known) and all(offset == task * self.per_node for task, offset in known)


def node_key(line: Line) -> NodeKey:
    """What tells the lines of one node from another's. A folder of per-rank files is one launcher's."""
    is_prefixed = line.host is not None and line.host not in line.text
    return launch_folder(line.source) or line.source, line.task, line.host if is_prefixed else None


def launch_folder(source: str) -> str | None:
    """The folder that an elastic launcher made for one launch, if `source` lies in one of its attempts."""
    folder, marker, _ = source.replace("\\", "/").partition("attempt_")
    return (folder or "./") if marker else None


def named_rank(text: str) -> int | None:
    """The one rank that a sentence such as `Error on rank 3` names."""
    ranks = set(_NAMED_RANK.findall(text[:300]))
    return int(ranks.pop()) if len(ranks) == 1 else None


def without_identity(text: str) -> str:
    """The text less what differs from one rank to the next whatever happens: ranks, process ids, devices, seeds."""
    return _IDENTITY.sub("", text)


def spans(ranks: Iterable[int]) -> str:
    """The ranks as text: `0-2, 5`."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    listed = [str(low) if low == high else f"{low}-{high}" for low, high in runs[:MAX_LISTED_SPANS]]
    return ", ".join(listed) + (" and more" if len(runs) > MAX_LISTED_SPANS else "")


def name_ranks(ranks: Collection[int]) -> str:
    """`rank 3`, or `ranks 0-2, 5`."""
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {spans(ranks)}"
