"""Tracebacks put together from the lines of each writer, which may be cut off or mixed with other output."""

import re
from typing import Literal

from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.model.indexed_log import IndexedLog
from firstfault_engine.model.lines import Line, Stream
from firstfault_engine.model.traceback import Frame, Raised, Relation, Style, Traceback
from firstfault_engine.readers.tracebacks import patterns
from firstfault_engine.readers.tracebacks.pytest_style import parse_pytest_reports
from firstfault_engine.readers.tracebacks.retyping import as_printed
from firstfault_engine.readers.tracebacks.wrapped import unwrap

# A traceback can only begin at a line that holds one of these.
OPENERS = (
    "Traceback", "File ", "Error", "Exception", "exception", "Interrupt", "SystemExit", "Fatal Python", "what():",
    "terminate called", "most recent call first", " In[", " In [", "<ipython-input", ".py in ", "frame #", "│",
    '.py", line ',
)  # fmt: skip
MAX_STRAY_LINES = 20  # of other output between two frames
MAX_MESSAGE_LINES = 60
MAX_LOOSE_LINES = 10  # unindented lines after an exception, which may be its message or the program's next words

_DIGITS_ALIKE = str.maketrans("123456789", "0" * 9)
_OTHER_OUTPUT = lazy_pattern(
    r"wandb:|srun:|slurmstepd|[=-]{20}|[$#>(]\S* |\S*Warning: |\S+:\d+: \w*Warning|\[[IWE]\d* |Original exception was"
    r"|Exception (?:ignored|in thread)|Error in |Process \S+:$|Killed$|Terminated$|\S+: line \d+: "
)
_QUOTES_ANOTHER = lazy_pattern(r'(?: \S+:|"""|\(pid=[^)]{0,300}\))$|RayTaskError|ray::')
_QUOTES_USER_CODE = lazy_pattern(r"from user code|Original traceback|Traceback of TorchScript")

_State = Literal["idle", "frames", "message", "linking", "threads"]


def find_tracebacks(log: IndexedLog) -> list[Traceback]:
    """Claims the frames and the source that they quote, so that their words are not taken for messages."""
    found = parse_pytest_reports(log)
    reported = {line for report in found for line in report.lines}
    openers = set(log.containing(*OPENERS))  # so that most lines cost one look-up
    parsers: dict[Stream, _Parser] = {}
    for line in (line for line in log.lines if line not in reported):
        parser = parsers.get(line.stream)
        if line in openers:
            parser = parser or parsers.setdefault(line.stream, _Parser(found))
        elif parser is None or parser.state == "idle":
            continue
        parser.feed(line, may_open=line in openers)
    for traceback in found:
        unwrap(traceback)
    log.claim(line for traceback in found for line in traceback.quoted)
    return found


class _Parser:
    """Reads the lines of one writer. Processes that print no prefix count as one."""

    def __init__(self, found: list[Traceback]) -> None:
        self.state: _State = "idle"
        self._found = found
        self._traceback = Traceback()
        self._relation: Relation = "first"
        self._margin = ""  # a logger's header, where it is repeated on each line
        self._cut = ""  # that header, as it was taken off the current line
        self._frame_indent = 2  # more where the whole traceback is indented, as in torchrun's summary
        self._unfinished = 0  # headers whose exception is still to come, where tracebacks are mixed
        self._strays = 0
        self._in_group = False
        self._in_current_thread = False
        self._wrapped_path = ""

    @property
    def _raised(self) -> Raised:
        return self._traceback.chain[-1]

    def feed(self, line: Line, *, may_open: bool) -> None:
        if not may_open and self._is_plain_source(line):
            self._take_source(line, line.text.strip(), is_numbered=False)
            return
        text = self._without_margin(line.text)
        self._cut = line.text[: len(line.text) - len(text)]
        if self._in_group and self.state != "idle":
            if member := patterns.GROUP_MEMBER.match(text):
                if member[1]:
                    self._link("nested", line)
                return
            if margin := patterns.GROUP_MARGIN.match(text):
                text = text[margin.end() :]
        body = text.strip()
        if not body or self._take_structure(line, text, body) or self._take_native(line, body):
            return
        if self.state == "message":
            self._take_message(line, text, body)
        elif self.state == "frames":
            self._take_between_frames(line, text, body)
        elif not self._take_exception(line, body, expected=self.state == "linking") and self.state == "threads":
            self._stray()

    def _is_plain_source(self, line: Line) -> bool:
        """Half of all the lines of tracebacks, which need none of the other tests."""
        is_ordinary = self._traceback.style == "python" and self._frame_indent == 2 and not self._in_group
        return is_ordinary and self.state == "frames" and line.text.startswith("    ") and not line.progress

    def _without_margin(self, text: str) -> str:
        width = len(self._margin)
        if width and self.state != "idle" and text[:width].translate(_DIGITS_ALIKE) == self._margin:
            return text[width + 1 :]
        return text

    def _take_structure(self, line: Line, text: str, body: str) -> bool:
        """Headers, chain markers and frames."""
        if "Traceback" in body and (header := patterns.HEADER.search(text)) and not _is_quoted(text, header):
            self._take_header(line, text[: header.start()], is_forward="forward" in header[0])
        elif "above exception" in body and (relation := _chain_relation(body)):
            if self.state == "idle" and not self._traceback.lines:
                self._begin(line)
            self._link(relation, line)
        elif "most recent call first" in body and (thread := patterns.THREAD.match(body)):
            if self.state != "threads":
                self._begin(line, "stack")
            self.state, self._in_current_thread = "threads", thread[1] != "Thread"
            self._quote(line)
        elif "File " in body and (found := patterns.FRAME.search(text)) and not self._is_quoted_frame(text, found):
            frame = Frame(found[1], int(found[2]), found[4])
            is_dumped = found[4] is not None and not found[3]
            if found[3] and text.startswith(" ", found.end()) and not is_dumped:  # its source, in the same line
                frame.code, frame.code_line = text[found.end() :].strip(), line
            self._take_frame(line, frame, self._cut + text[: found.start()], is_dumped=is_dumped)
        elif self.state == "idle" and (cut := patterns.cut_frame(body)):
            self._take_frame(line, cut, "  ")
        elif body[0] in "│╰":
            return self._take_boxed(line, body.strip("│ "))
        elif not text.startswith(" ") and (cell := patterns.notebook_frame(body)):
            self._take_frame(line, cell, "")
            self._traceback.style = "final"
        else:
            return False
        return True

    def _take_header(self, line: Line, before: str, *, is_forward: bool) -> None:
        is_nested = before.strip().endswith("Original") or "(RANK " in line.text or self._quotes_another()
        if self.state == "linking":
            self._extend_chain(self._relation)
        elif self.state == "message" and is_nested and not before.strip().startswith("traceback"):
            self._extend_chain("nested")
        elif self.state == "frames" and self._traceback.has_header and self._traceback.style == "python":
            self._unfinished += 1
        else:
            self._begin(line, "forward" if is_forward else "python", before)
            self._in_group = before.rstrip().endswith("Exception Group")
            if patterns.exception_type(before.strip(" -"), expected=True) and before.endswith("  "):
                self._traceback.style = "final"  # IPython names the type in its header
        self._traceback.has_header = True
        self._quote(line)

    def _take_frame(self, line: Line, frame: Frame, before: str, *, is_dumped: bool = False) -> None:
        if is_dumped:
            if self.state != "threads":
                self._begin(line, "stack")
                self.state = "threads"
            if self._in_current_thread:
                self._raised.frames.insert(0, frame)
        else:
            if self.state == "linking":
                self._extend_chain(self._relation)
            elif self.state == "message" and not self._unfinished and self._quotes_another():
                if not _QUOTES_USER_CODE.search(self._raised.message):
                    self._extend_chain("nested")
            elif self.state != "frames" and not self._is_in_quoted_user_code():
                self._begin(line, margin=before)
            self._margin = before.rstrip().translate(_DIGITS_ALIKE)
            self._frame_indent = len(before) - len(before.rstrip()) - bool(self._margin)
            self._raised.frames.append(frame)
        self._quote(line)

    def _take_boxed(self, line: Line, body: str) -> bool:
        """A line inside rich's box, where a long path is folded."""
        frame = patterns.boxed_frame(self._wrapped_path + body) or patterns.boxed_frame(f"{self._wrapped_path} {body}")
        if frame is None and self.state != "frames":
            return False
        is_path = frame is None and " " not in body and (body.startswith("/") or bool(self._wrapped_path))
        self._wrapped_path = (self._wrapped_path + body)[:1000] if is_path and body else ""
        if frame:
            self._take_frame(line, frame, "")
            self._traceback.style = "final"
        else:
            self._take_source(line, body.replace("│", " "), is_numbered=True)
        return True

    def _take_native(self, line: Line, body: str) -> bool:
        """What faulthandler and the C++ runtime print as a process dies."""
        if fatal := patterns.FATAL.search(body):
            self._begin(line, "final")
            self._name(line, fatal[1], body[fatal.start() :])
            self.state = "threads"
        elif thrown := patterns.NATIVE_TYPE.search(body):
            self._begin(line, "final")
            self._name(line, thrown[1], body)
        elif body.startswith("what():"):
            if self.state != "message" or not patterns.NATIVE_TYPE.search(self._raised.message):
                self._begin(line, "final")
            name = self._raised.type or "std::exception"
            self._raised.texts, self._raised.lines = [], []
            self._name(line, name, f"{name}: {body.removeprefix('what():').strip()}")
        elif patterns.NATIVE_FRAME.match(body):
            if not self._traceback.lines:
                self._begin(line, "stack")
                self.state = "idle"
            elif self.state == "message" and self._traceback.style == "final":
                self.state = "idle"  # a C++ exception ends with its frames
            self._traceback.quoted.append(line)
        else:
            return False
        return True

    def _take_between_frames(self, line: Line, text: str, body: str) -> None:
        frames = self._raised.frames
        awaits_code = bool(frames) and frames[-1].code is None
        is_indented = len(text) - len(text.lstrip()) > max(self._frame_indent - 2, 0)
        if self._traceback.style == "forward" and body.startswith("(Triggered internally"):
            self.state = "idle"
        elif self._traceback.style == "final" and patterns.NUMBERED_SOURCE.match(body):
            self._take_source(line, body, is_numbered=True)
        elif self._take_exception(line, body, expected=not is_indented):
            return
        elif (is_indented or awaits_code) and not line.progress:
            self._take_source(line, body, is_numbered=False)
        else:
            self._stray()

    def _take_source(self, line: Line, body: str, *, is_numbered: bool) -> None:
        self._quote(line)
        if not self._raised.frames or patterns.MARKS.match(body):
            return
        frame = self._raised.frames[-1]
        if not is_numbered:
            if frame.code is None and self._traceback.style != "final":
                frame.code, frame.code_line = body, line
        elif (numbered := patterns.NUMBERED_SOURCE.match(body)) and numbered[1]:
            frame.line, frame.code, frame.code_line = int(numbered[2]), body[numbered.end() :].strip(), line

    def _take_exception(self, line: Line, body: str, *, expected: bool) -> bool:
        body = patterns.untangled(body)
        is_due = self.state in ("frames", "linking") and self._traceback.style != "forward"
        if (is_due and expected) or patterns.exception_type(body, expected=False):
            body = as_printed(body)
        name = patterns.exception_type(body, expected=expected and is_due)
        if name is None:
            return False
        if self.state == "linking":
            self._extend_chain(self._relation)
        elif self._awaits_scripts_error():
            self._extend_chain("nested")
        elif not is_due:
            self._begin(line)
        self._name(line, name, body)
        return True

    def _take_message(self, line: Line, text: str, body: str) -> None:
        raised = self._raised
        if raised.texts[-1].rstrip(": ") == raised.type and body.startswith(": "):
            raised.texts[-1], raised.lines[-1] = f"{raised.type}: {body.lstrip(': ')}", line
            self._traceback.lines.append(line)
            return
        if self._is_in_quoted_user_code() and raised.frames and raised.frames[-1].code is None:
            self._take_source(line, body, is_numbered=False)
            return
        if self._awaits_scripts_error() and len(raised.texts) > 1 and not line.progress:
            if not self._take_exception(line, body, expected=False):
                self._quote(line)
            return
        if self._unfinished and text.startswith("    "):
            self._traceback.quoted.append(line)  # the source line of a rank that is still printing its frames
            return
        is_announced = raised.texts[-1].endswith(":") and raised.name != "KeyboardInterrupt"
        if not is_announced and self._take_exception(line, body, expected=False):
            return
        has_prefix = line.raw.startswith("[rank") or (bool(self._margin) and text != line.text)
        is_sure = is_announced or has_prefix or text[0] in " \t"
        is_other = line.progress or _OTHER_OUTPUT.match(body) or (line.time and not has_prefix and line.time in text)
        if is_other or len(raised.texts) >= MAX_MESSAGE_LINES or self._strays >= MAX_LOOSE_LINES:
            self.state = "idle"
            return
        raised.say(body, line)
        if is_sure and not self._strays:
            self._traceback.lines.append(line)
        elif not is_sure:
            self._strays += 1

    def _begin(self, line: Line, style: Style = "python", margin: str = "") -> None:
        mixed = self._traceback if self._unfinished and self.state == "message" and style == "python" else None
        self._traceback = Traceback(style, margin=margin)
        if mixed:  # the frames of all the mixed tracebacks went to the first to finish
            self._traceback.has_header, self._raised.frames = True, list(mixed.chain[0].frames)
        self._unfinished = self._unfinished - 1 if mixed else 0
        self._found.append(self._traceback)
        self._traceback.lines.append(line)
        self.state, self._margin, self._strays, self._in_group = "frames", "", 0, False

    def _link(self, relation: Relation, line: Line) -> None:
        self.state, self._relation = "linking", relation
        self._quote(line)

    def _extend_chain(self, relation: Relation) -> None:
        self._traceback.chain.append(Raised(relation))
        self.state, self._strays = "frames", 0

    def _name(self, line: Line, name: str, text: str) -> None:
        self._raised.type = name
        self._raised.say(text, line)
        self._keep(line)
        self.state, self._strays = "message", 0

    def _quote(self, line: Line) -> None:
        self._keep(line)
        self._traceback.quoted.append(line)
        self._strays = 0

    def _keep(self, line: Line) -> None:
        if not self._traceback.lines or self._traceback.lines[-1] is not line:
            self._traceback.lines.append(line)

    def _stray(self) -> None:
        self._strays += 1
        if self._strays > MAX_STRAY_LINES:
            self.state = "idle"

    def _is_quoted_frame(self, text: str, found: re.Match[str]) -> bool:
        """A frame inside a string, or one of a stack that starts in the middle of an error's message."""
        if "\\n" in text[found.end() :][:3] or _has_frame_in_message(text.strip()):
            return True
        return self.state == "message" and not self._strays and _has_frame_in_message(self._raised.texts[0])

    def _quotes_another(self) -> bool:
        return bool(self._raised.texts and _QUOTES_ANOTHER.search(self._raised.texts[-1]))

    def _awaits_scripts_error(self) -> bool:
        """TorchScript quotes pages of code before the error that it passes on."""
        return self.state == "message" and self._raised.texts[0].endswith("in the TorchScript interpreter.")

    def _is_in_quoted_user_code(self) -> bool:
        """Dynamo and TorchScript end their messages with the frames that they were compiling."""
        return self.state == "message" and any(_QUOTES_USER_CODE.match(text) for text in self._raised.texts)


def _chain_relation(text: str) -> Relation | None:
    return next((relation for marker, relation in patterns.CHAIN_MARKERS.items() if marker in text), None)


def _has_frame_in_message(text: str) -> bool:
    """Another rank's frame that was written into the middle of this line would have kept its indent."""
    words, mark, _ = text.partition(' File "')
    return bool(mark) and not words.endswith(" ") and patterns.exception_type(words, expected=False) is not None


def _is_quoted(text: str, header: re.Match[str]) -> bool:
    """A traceback inside a string, as in generated text or a JSON field, is data."""
    return "\\n" in text[header.end() : header.end() + 4]
