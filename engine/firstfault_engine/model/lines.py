"""A line of a log, with its writer."""

from dataclasses import dataclass

Writer = tuple[int | None, int | None, int | None, str | None, int | None]
Stream = tuple[str, Writer]


@dataclass(slots=True, eq=False)
class Line:
    """One line of a log, or one row or record of another input. Two are equal only if they are the same one."""

    source: str
    number: int  # 1-based; the pieces of one physical line share it
    text: str  # clean, masked and without launcher prefixes; indentation is kept
    raw: str  # clean and masked, with its prefixes: what evidence quotes
    rank: int | None = None  # global, where a prefix or the file's name says so outright
    local_rank: int | None = None
    task: int | None = None  # of `srun -l`: a rank or a node
    host: str | None = None  # or pod
    pid: int | None = None
    process: str | None = None  # a named process: "EngineCore_DP0", "RayTrainWorker"
    attempt: int | None = None  # of an elastic job, where the file's path says so
    time: str | None = None  # as printed
    seconds: float | None = None  # the same time, comparable within one host
    progress: bool = False  # a metric line or a progress bar: its writer was alive and working
    step: int | None = None  # the training step that such a line shows
    epoch: int | None = None  # the epoch that such a line shows, as printed; its steps may count within it
    global_step: int | None = None  # since training began, where a bar counts `step` within an epoch of known length
    position: int = 0  # orders the lines of one source, also the redraws of a bar, which share a number
    number_in_file: int | None = None  # where `number` counts the lines that were taken out of an export

    @property
    def writer(self) -> Writer:
        """What tells the process that wrote it from the others."""
        return self.rank, self.local_rank, self.task, self.host, self.pid

    @property
    def stream(self) -> Stream:
        """The same for all that one process wrote to one file."""
        return self.source, self.writer

    @property
    def is_bar(self) -> bool:
        """Whether it draws a progress bar with a percentage, as tqdm does."""
        return "%|" in self.text

    @property
    def may_be_bar(self) -> bool:
        """Whether it shows a percentage or a rate. A bar of unknown length has only the rate."""
        return self.is_bar or "it/s" in self.text or "s/it" in self.text

    def follows(self, other: "Line") -> bool:
        """Whether it comes after `other` in the same file."""
        return self.source == other.source and self.position > other.position

    @property
    def is_from_cpp(self) -> bool:
        """Whether it names a C++ source line, as torch's own threads do whatever the program is doing."""
        return ".cpp:" in self.text

    @property
    def cited_number(self) -> int:
        return self.number_in_file or self.number


def template_of(text: str) -> str:
    """What is left of a text without its numbers: the same for each rank and each step."""
    # Bytes are translated several times as fast as a string.
    return text.encode(errors="surrogatepass").translate(None, b"0123456789").decode(errors="surrogatepass")


def file_name(path: str) -> str:
    """The last part of a path, which may be of another system."""
    return path.replace("\\", "/").rpartition("/")[2]
