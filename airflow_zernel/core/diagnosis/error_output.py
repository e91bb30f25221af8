"""Finds the part of a failed process's last lines that says why it failed.

A log is full of errors that were handled, and of code that mentions errors. So only the last traceback counts, and in
it only the exceptions' messages.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from airflow_zernel.agent.reporting.parsing import COLOUR
from airflow_zernel.core.diagnosis.matching import Match, Matcher
from airflow_zernel.core.signatures import Signature
from airflow_zernel.core.spec import Cause

PREFIX = re.compile(r"\[rank(\d+)\]: ?")  # torch.distributed puts it before each line of a traceback
HEADER = re.compile(r"Traceback \(most recent call last\):$")
CAUSED = "The above exception was the direct cause of the following exception:"
WHILE_HANDLING = "During handling of the above exception, another exception occurred:"
# With these errors, a launcher only says that one of its processes has failed.
WRAPPER = re.compile(r"\S*(ChildFailedError|CalledProcessError)\b")
LAUNCHER_RANK = re.compile(r"Root Cause.*?\n\s*rank\s*: (\d+)", re.DOTALL)
MAX_MESSAGE_LINES = 12
MAX_TRAILING_LINES = 40  # lines that exit handlers may print after the traceback that ended a process
PLAIN_LINES = 15  # how many count when there is no traceback
CRASH_LINES = 60  # the same after a crash, whose report is long


@dataclass(frozen=True)
class ErrorOutput:
    """The lines that explain a failure, and the signature that they match."""

    lines: list[str]  # to show
    signature: Signature | None = None
    headline: str | None = None  # the one line that says most
    rank: int | None = None  # if the text names it
    is_traceback: bool = False

    @property
    def cause(self) -> Cause | None:
        return self.signature.cause if self.signature and self.signature.cause != "echo" else None

    @property
    def is_secondary(self) -> bool:
        return self.signature is not None and self.signature.is_secondary


@dataclass
class _Traceback:
    """A traceback, together with those that are chained to it."""

    rank: int | None
    at: int  # where in the tail its last message begins
    is_ignored: bool = False
    lines: list[str] = field(default_factory=list)
    messages: list[list[str]] = field(default_factory=lambda: [[]])  # a list for each error that stands by itself
    headlines: list[str] = field(default_factory=list)  # each exception's first line
    state: Literal["frames", "message", "chained"] = "frames"  # "chained": another is to follow

    @property
    def headline(self) -> str:
        return self.headlines[-1] if self.headlines else ""


def read(tail: Sequence[str], matcher: Matcher, *, crashed: bool = False) -> ErrorOutput:
    """Read a process's last lines. If it `crashed`, by a signal such as SIGABRT, native code printed the reason."""
    tail = [COLOUR.sub("", line) for line in tail]
    bare = [PREFIX.sub("", line, count=1) for line in tail]
    tracebacks = [each for each in _tracebacks(tail) if each.headline and not each.is_ignored]
    if tracebacks and WRAPPER.match(tracebacks[-1].headline):
        return _read_launcher(tracebacks, bare, matcher)
    if tracebacks and len(tail) - tracebacks[-1].at <= MAX_TRAILING_LINES:
        output = _read_traceback(tracebacks[-1], matcher)
    else:
        lines = _last_lines(bare, CRASH_LINES if crashed else PLAIN_LINES)
        output = ErrorOutput(lines, *(_best(matcher.find(lines)) or ()))
    if output.signature and not output.signature.is_conclusive:  # NCCL logs its reason, and raises a vague error.
        reason = _best(matcher.find([line for line in bare if "NCCL WARN" in line]))
        if reason and reason.signature.is_conclusive:
            return replace(output, signature=reason.signature, headline=reason.line)
    return output


def _read_launcher(tracebacks: list[_Traceback], bare: list[str], matcher: Matcher) -> ErrorOutput:
    """A command that starts ranks itself prints all of their errors, and then its own."""
    ranks = [_read_traceback(each, matcher) for each in tracebacks if not WRAPPER.match(each.headline)]
    named = LAUNCHER_RANK.search("\n".join(bare))
    if not ranks:
        lines = _last_lines(bare, CRASH_LINES)
        found = _best([match for match in matcher.find(lines) if match.signature.cause != "echo"])
        output = ErrorOutput(lines, *(found or (None, tracebacks[-1].headline.strip())))
    else:
        output = min(reversed(ranks), key=lambda output: output.is_secondary)
    return replace(output, rank=int(named[1])) if output.rank is None and named else output


def _read_traceback(traceback: _Traceback, matcher: Matcher) -> ErrorOutput:
    """An error that was raised while handling another can name a cause, but cannot make the first one an echo."""
    messages = [line for message in traceback.messages for line in message]
    # Anything may have printed the lines after an exception's first, such as an exit handler that lost its connection.
    own = [line for line in traceback.messages[0] if line in traceback.headlines or line.startswith("nccl")]
    conclusive = [match for match in matcher.find(messages) if match.signature.is_conclusive]
    signature, headline = _best(conclusive) or _best(matcher.find(own)) or (None, traceback.headline)
    return ErrorOutput(traceback.lines, signature, headline, traceback.rank, is_traceback=True)


def _last_lines(lines: list[str], count: int) -> list[str]:
    return [line for line in lines if line.strip()][-count:]


def _best(matches: list[Match]) -> Match | None:
    """The first match counts, except that "DistNetworkError: Connection reset by peer" is an echo."""
    is_echo = any(match.signature.cause == "echo" for match in matches)
    return next((match for match in matches if not (is_echo and match.signature.cause == "network")), None)


def _tracebacks(tail: list[str]) -> list[_Traceback]:
    found: list[_Traceback] = []
    open_: dict[int | None, _Traceback] = {}  # by rank, since the lines of several can interleave
    for at, text in enumerate(tail):
        prefix = PREFIX.search(text)
        rank, line = (int(prefix[1]), text[prefix.end() :]) if prefix else (None, text)
        current = open_.get(rank)
        is_header = HEADER.search(line) and not line.startswith("Original ")  # a worker's is part of the message
        if is_header and current and current.state == "chained":
            current.state = "frames"
        elif is_header or (not found and line.startswith('  File "')):  # the tail may begin in the middle of one
            is_ignored = at > 0 and "Exception ignored" in tail[at - 1]
            current = open_[rank] = _Traceback(rank, at, is_ignored)
            found.append(current)
        elif current is None or not _extend(current, line, at):
            open_.pop(rank, None)
            continue
        current.lines.append(line)
    return found


def _extend(traceback: _Traceback, line: str, at: int) -> bool:
    """Return whether the line still belongs to it."""
    if line in (CAUSED, WHILE_HANDLING):
        traceback.state = "chained"
        if line == WHILE_HANDLING:
            traceback.messages.append([])
    elif line.startswith((" ", "Original Traceback")) or not line:
        return traceback.state != "message" or at - traceback.at <= 2 * MAX_TRAILING_LINES
    elif traceback.state == "frames":
        traceback.state, traceback.at = "message", at
        traceback.headlines.append(line)
        traceback.messages[-1].append(line)
    elif len(traceback.messages[-1]) < MAX_MESSAGE_LINES:
        traceback.messages[-1].append(line)
    else:
        return False
    return True
