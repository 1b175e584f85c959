"""Reads launcher prefixes and logger headers, which say who wrote a line and when."""

from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.model.lines import Line

MAX_STACKED = 12
MAX_HOSTS = 10_000

_PREFIX = lazy_pattern(
    r" {0,8}\[rank(?P<rank>\d{1,7})\]: ?"
    r"| {0,8}\[(?:default|trainer|worker|(?=\d+\]:(?! \S)))(?P<local_rank>\d{1,4})\]:"
    r"|\[(?:[\w@.-]{1,80},)?(?:mpirank:)?(?P<mpi>\d{1,7})(?:,(?P<mpi_host>[\w.-]{1,80}))?\] ?<std(?:out|err)>:"
    r"|(?P<replica>[\w.-]{1,80}/\d{1,6}) (?=\[(?:default)?\d{1,4}\]:)"
    r"|\[pod/(?P<pod>[\w.-]+)/[\w.-]+\] ?"
    r"|(?P<service>[a-z][\w.-]{0,60}[-_]\d{1,4}) {1,30}\|(?: |$)"
    # SkyPilot's `, rank=1` counts nodes, and vLLM's ` rank=1` workers.
    r"|\((?P<process>[A-Za-z_][\w.:<>-]{0,80}(?: [A-Z]\w{1,60})?)?(?:, rank=\d{1,7}| ?rank=(?P<worker>\d{1,7}))?"
    r",? ?pid=(?P<pid>\d{1,9})(?:, ip=(?P<ip>[\w.:]+))?\) ?"
    r"|(?P<kaggle>\d{1,6}\.\ds {1,4}\d{1,7})(?: {4}| |$)"
    r"|(?P<buildkit>#\d{1,4} \d{1,6}\.\d{1,3})(?: |$)"
    r"|(?P<stamp>\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|[+-]\d\d:\d\d))(?: std(?:out|err) [FP])?(?: |$)"
    r"|(?:DEBUG|INFO|WARNING|ERROR|CRITICAL) (?P<vllm>\d\d-\d\d \d\d:\d\d:\d\d)(?:\.\d+)? \[?[\w/.-]+:\d+\] ?"
    r"|(?P<quote> {0,3}>(?: |$))"
    r"|(?P<powershell>(?:python3?|torchrun|accelerate)(?:\.exe)? : )"
    r"|(?P<label> {0,6}[a-z0-9][\w.-]{0,62}):(?: |$)"
)
_WRAPPING = r'\n(?:> |\{"log": ?"|\d{4}-\S{10,30}Z )? {0,10}'
# What only a program's own output starts with, so that a label before it must be a launcher's.
_LABELLED = lazy_pattern(
    _WRAPPING
    + r"([a-z0-9][\w.-]{0,62}): (?:\[(?:rank|default)\d+\]:|Traceback \(most|  File \\?\"|\[20\d\d-\d\d-\d\d \d"
    r"|[EWI]\d{4} \d\d:|\[[EW]\d{0,4} |\S{1,64}:\d+:\d+ \[\d+\] )"
)
_NUMBERED = lazy_pattern(_WRAPPING + r"\d{1,6}: ")
_NOT_HOSTS = frozenset(
    {"wandb", "error", "warning", "info", "debug", "stderr", "stdout", "traceback", "message", "srun", "exception"}
)
_TIME = lazy_pattern(
    r"(?:(?:20\d\d[-/])?(?P<month>[01]\d)[-/](?P<day>[0-3]\d)(?:/20\d\d)?[ T_]|(?<![\w])[EWIF](?P<date>\d{3,4}) )"
    r"(?P<clock>(?P<hour>[0-2]\d):(?P<minute>[0-5]\d):(?P<second>[0-6]\d))(?:[.,](?P<fraction>\d{1,9}))?"
)
_CLOCK_END = lazy_pattern(r":\d\d:\d\d")  # found many times as fast, by its first character
_NCCL = lazy_pattern(r"(?:^|\] )([\w.-]{1,64}):(\d{1,9}):\d+ \[\d+\] ")
_OWN_RANK = lazy_pattern(
    r"(?:^|[\]\d|:-] ?|(?:INFO|WARNING|ERROR|DEBUG) +)"
    r"(?:[\[(](?:global[_ ])?(?:rank|RANK|Rank)[ :=_]{0,2}(\d{1,7})(?:/\d+)?[\])]|(?:global_)?rank=(\d{1,7})\b)"
    r"|^(?:rank|Rank|RANK) ?(\d{1,7})(?::| \|| step|, (?:[Ee]poch|[Ss]tep|[Ii]ter|[Bb]atch))"
    r"|^\[[rR](\d{1,7})\] "
)
_VLLM_WORKER = lazy_pattern(r"Worker_TP(\d{1,7})(?:_EP\1)?")
_HEADER_CHARS = 110
_DAYS_BEFORE = (0, 0, 31, 60, 91, 121, 152, 182, 213, 244, 274, 305, 335)


class Labels:
    """The labels such as `3: ` and `box-b: ` that a source's launcher was seen to write. No others are prefixes."""

    def __init__(self) -> None:
        self.tasks = False
        self.hosts: set[str] = set()

    def learn(self, text: str) -> None:
        sample = "\n" + text
        for name in set(_LABELLED.findall(sample)) - _NOT_HOSTS:
            if name.isdigit():
                self.tasks = True
            elif len(self.hosts) < MAX_HOSTS and not name.endswith(("Error", "Exception", "Warning", ".py")):
                self.hosts.add(name)
        if not self.tasks and len(_NUMBERED.findall(sample)) >= max(3, sample.count("\n") * 0.6):
            self.tasks = True


def read_prefixes(line: Line, text: str, start: int, labels: Labels) -> int:
    """Fills in the writer from the prefixes at `start`, and returns where they end."""
    outer_rank = None
    for _ in range(MAX_STACKED):
        found = _PREFIX.match(text, start)
        if not found:
            break
        match found.lastgroup:
            case "rank":
                # torchtitan names torchrun's role "rank", so that a local rank comes first and looks global.
                if outer_rank is not None:
                    line.local_rank = outer_rank
                line.rank = int(found["rank"])
                outer_rank = None if found[0].endswith(" ") else line.rank
            case "local_rank":
                line.local_rank = int(found["local_rank"])
            case "mpi" | "mpi_host":
                line.rank, line.host = int(found["mpi"]), found["mpi_host"] or line.host
            case "replica":
                line.host = found["replica"]
            case "pod" | "service":
                name = found["pod"] or found["service"]
                if name.startswith(("step", "epoch", "iter", "layer", "batch")):
                    break
                line.host = name
            case "pid" | "ip":
                line.process, line.pid, line.host = found["process"], int(found["pid"]), found["ip"] or line.host
                rank = found["worker"] or _tensor_parallel_rank(line.process or "")
                line.rank = int(rank) if rank else line.rank
            case "stamp" | "vllm":
                read_time(line, found[0])
            case "label":
                label = found["label"].lstrip()
                if labels.tasks and line.task is None and line.rank is None and label.isdigit() and len(label) < 7:
                    line.task = int(label)
                elif label in labels.hosts:
                    line.host = label
                else:
                    break
        start = found.end()
    return start


def read_header(line: Line) -> None:
    """Fills in what a logger's header says. The header stays in the text, since it also says who is speaking."""
    head = line.text[:_HEADER_CHARS]
    if head.count(":") >= 2:
        read_time(line, head)
        if "NCCL " in line.text and (nccl := _NCCL.search(head)):
            line.host, line.pid = line.host or nccl[1], int(nccl[2])
    may_name_rank = "ank" in head or "ANK" in head or head.startswith(("[r", "[R"))
    if line.rank is None and may_name_rank and (own := _OWN_RANK.search(head)):
        # The watchdog's `[Rank 1]` counts within one process group, and DeepSpeed's logger speaks for all ranks.
        is_foreign = ".cpp:" in head or "log_dist]" in head or ("[Rank " in own[0] and _is_c10d(line.text))
        if not is_foreign and not head.startswith(" "):
            line.rank = int(own[own.lastindex or 0])


def read_time(line: Line, text: str) -> None:
    """Fills in the line's time from the first timestamp in `text`."""
    found = _CLOCK_END.search(text) and _TIME.search(text)
    if not found:
        return
    month, day, date, _, hour, minute, second, fraction = found.groups()
    month, day = divmod(int(date), 100) if date else (int(month), int(day))
    if not 1 <= month <= 12:
        return
    line.time = found[0][1:] if date else found[0]
    # Not every header has a year. c10's nine digits come from another clock than its seconds.
    part = float("." + fraction) if fraction and not (date and len(fraction) == 9) else 0.0
    line.seconds = (_DAYS_BEFORE[month] + day) * 86400 + int(hour) * 3600 + int(minute) * 60 + int(second) + part


def _tensor_parallel_rank(process: str) -> str | None:
    """Returns the rank in a vLLM worker's name, if it names only the tensor-parallel group and so is global."""
    found = _VLLM_WORKER.fullmatch(process)
    return found[1] if found else None


def _is_c10d(text: str) -> bool:
    return any(word in text for word in ("NCCL", "atchdog", "monitoredBarrier", "ProcessGroup", "Error: [Rank"))
