"""Rewrites the settings and quotes in advice, which entries write for a POSIX shell, for the job's own shell."""

import re
import shlex
from collections.abc import Mapping

from firstfault_engine.lazy_pattern import lazy_pattern

_SETTING = r"[A-Z][A-Z0-9_]*=[^\s`]*[^\s`.,;:)]"
_SETTINGS = rf"{_SETTING}(?: {_SETTING})*"
_EXPORT = lazy_pattern(rf"\b[Ee]xport (`?)({_SETTINGS})")
_BARE_EXPORT = lazy_pattern(r"\b[Ee]xport (?=[A-Z][A-Z0-9_]+\b)")
_IN_BACKTICKS = lazy_pattern(rf"(?<=`)(?=[A-Z0-9]+_)(?:env )?({_SETTINGS})(?: (?=[^`\n]+`)|(?=`))")
_STARTS_LINE = lazy_pattern(rf"(?m)^(?:env )?({_SETTINGS}) (?![=#])")
_BEFORE_COMMAND = lazy_pattern(rf"(?:env )?({_SETTINGS}) ")
_IN_OTHER_SHELL = lazy_pattern(r"""\$env:(\w+)='([\w+=:,./-]+)'; |set "(\w+)=([\w+=:,./-]+)" && """)
_PROGRAM_TEXT = lazy_pattern(r"(?<= -c )'([^'`$%]*)'")
_QUOTED_WORD = lazy_pattern(r""""[^"]*"|'([^']*)'(?!")""")
# By shell: how a variable is set, and what joins two commands.
_SYNTAX = {"powershell": ("$env:{}='{}'", "; "), "cmd": ('set "{}={}"', " && ")}


def advice_for_shell(text: str, facts: Mapping[str, str]) -> str:
    """A fix with each `export NAME=value`, and each setting between backticks, in the job's syntax."""
    if (shell := facts.get("shell", "")) not in _SYNTAX:
        return text

    def rewritten(found: re.Match[str]) -> str:
        return ("Run " if found[0].startswith("E") else "") + found[1] + _assignments(found[2], shell)

    text = _BARE_EXPORT.sub(lambda found: "Set " if found[0][0] == "E" else "set ", _EXPORT.sub(rewritten, text))
    return _program_text(_IN_BACKTICKS.sub(lambda found: _before_command(found, shell), text))


def snippet_for_shell(text: str, facts: Mapping[str, str]) -> str:
    """The same, and with each line `NAME=value program` in the job's syntax."""
    if (shell := facts.get("shell", "")) in _SYNTAX:
        text = _STARTS_LINE.sub(lambda found: _before_command(found, shell), text)
    return advice_for_shell(text, facts)


def command_for_shell(command: str, facts: Mapping[str, str]) -> str:
    """`NAME=value program` in the job's syntax."""
    set_up, shell = facts.get("command.set_up", ""), facts.get("shell", "")
    start = len(set_up) if command.startswith(set_up) else 0
    if "windows" in facts and shell != "bash" and command.startswith("command -v "):
        command = command.replace("command -v", "where.exe", 1)  # to PowerShell a bare `where` is a filter
    if shell not in _SYNTAX:
        return command
    command = _program_text(command)
    if shell == "cmd":  # to which a single quote is a letter like any other
        command = _QUOTED_WORD.sub(lambda word: word[0] if word[1] is None else quoted(word[1], facts), command)
    if (found := _BEFORE_COMMAND.match(command, start)) is None:
        return command
    return command[:start] + _before_command(found, shell) + command[found.end() :]


def quoted(word: str, facts: Mapping[str, str]) -> str:
    """A path or name as one word of the job's shell."""
    shell = facts.get("shell")
    if shell not in _SYNTAX:
        return f"~/{shlex.quote(word[2:])}" if word.startswith("~/") else shlex.quote(re.sub("^-", "./-", word))
    if re.fullmatch(r"\w[\w.:\\/+-]*", word):
        return word
    if shell == "cmd":  # which has no way to quote these three
        return '"' + re.sub('["%!]', "_", word) + '"'
    return "'" + re.sub("['‘’‚‛]", r"\g<0>\g<0>", word) + "'"


def posix_form(command: str) -> str:
    """Undoes `command_for_shell`, for a terminal whose shell is not the job's."""
    return _IN_OTHER_SHELL.sub(lambda found: f"{found[1] or found[3]}={found[2] or found[4]} ", command)


def _program_text(command: str) -> str:
    """`python -c '…'` with its quotes swapped: neither shell of Windows passes inner double quotes on."""
    return _PROGRAM_TEXT.sub(lambda found: '"' + found[1].replace('"', "'") + '"', command)


def _before_command(found: re.Match[str], shell: str) -> str:
    return _assignments(found[1], shell) + (_SYNTAX[shell][1] if found[0].endswith(" ") else "")


def _assignments(settings: str, shell: str) -> str:
    form, joint = _SYNTAX[shell]
    return joint.join(form.format(*setting.split("=", 1)) for setting in settings.split())
