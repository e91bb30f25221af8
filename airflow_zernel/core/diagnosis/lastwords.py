"""Find, in the last lines of a process that failed, the part that says why.

A log is full of errors that were handled and of code that mentions them, so only the last traceback is believed, and of
that only the exceptions' messages.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from airflow_zernel.agent.reporting.reading import COLOUR
from airflow_zernel.core.diagnosis.signatures import Signature
from airflow_zernel.core.spec import Cause

PREFIX = re.compile(r"\[rank(\d+)\]: ?")  # torch.distributed puts it before each line of a traceback
HEADER = re.compile(r"Traceback \(most recent call last\):$")
CAUSED = "The above exception was the direct cause of the following exception:"
WHILE_HANDLING = "During handling of the above exception, another exception occurred:"
# With these a launcher only says that a process of its own has failed.
WRAPPER = re.compile(r"\S*(ChildFailedError|CalledProcessError)\b")
LAUNCHER_RANK = re.compile(r"Root Cause.*?\n\s*rank\s*: (\d+)", re.DOTALL)
MESSAGE_LINES = 12
AFTERWORD = 40  # lines that exit handlers may print after the traceback that ended a process
PLAIN_LINES = 15


@dataclass(frozen=True)
class LastWords:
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
    """With those that are chained to it."""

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


def read(tail: Sequence[str], signatures: Sequence[Signature], *, crashed: bool = False) -> LastWords:
    """`crashed`: it ended by a signal such as SIGABRT, so that its reason is native code's and no traceback."""
    tail = [COLOUR.sub("", line) for line in tail]
    bare = [PREFIX.sub("", line, count=1) for line in tail]
    tracebacks = [each for each in _tracebacks(tail) if each.headline and not each.is_ignored]
    if tracebacks and WRAPPER.match(tracebacks[-1].headline):
        return _read_launcher(tracebacks, bare, signatures)
    if tracebacks and len(tail) - tracebacks[-1].at <= AFTERWORD:
        words = _read_traceback(tracebacks[-1], signatures)
    else:
        words = _read_plain(bare, signatures, 4 * PLAIN_LINES if crashed else PLAIN_LINES)
    if words.signature and not words.signature.is_telling:  # NCCL warns of its reason, and raises something vague
        warnings = [line for line in bare if "NCCL WARN" in line]
        reason = _match(warnings, signatures)
        if reason and reason[0].is_telling:
            return replace(words, signature=reason[0], headline=reason[1])
    return words


def _read_launcher(tracebacks: list[_Traceback], bare: list[str], signatures: Sequence[Signature]) -> LastWords:
    """A command that starts ranks itself prints all of their words, and then its own."""
    ranks = [_read_traceback(each, signatures) for each in tracebacks if not WRAPPER.match(each.headline)]
    named = LAUNCHER_RANK.search("\n".join(bare))
    if not ranks:
        words = _read_plain(bare, [each for each in signatures if each.cause != "echo"], 4 * PLAIN_LINES)
        words = replace(words, headline=words.headline or tracebacks[-1].headline.strip())
    else:
        words = min(reversed(ranks), key=lambda words: words.is_secondary)
    return replace(words, rank=int(named[1])) if words.rank is None and named else words


def _read_traceback(traceback: _Traceback, signatures: Sequence[Signature]) -> LastWords:
    """An error that came while handling another can name a cause, but cannot make the first an echo."""
    messages = [line for message in traceback.messages for line in message]
    # What follows an exception's first line may be anyone's, such as an exit handler that has lost its own connection.
    own = [line for line in traceback.messages[0] if line in traceback.headlines or line.startswith("nccl")]
    found = _match(messages, [signature for signature in signatures if signature.is_telling]) or _match(own, signatures)
    signature, headline = found or (None, traceback.headline)
    return LastWords(traceback.lines, signature, headline, traceback.rank, is_traceback=True)


def _read_plain(bare: list[str], signatures: Sequence[Signature], count: int) -> LastWords:
    lines = [line for line in bare if line.strip()][-count:]
    return LastWords(lines, *(_match(lines, signatures) or ()))


def _match(lines: list[str], signatures: Sequence[Signature]) -> tuple[Signature, str] | None:
    found = [(signature, line) for signature in signatures if (line := signature.find(lines)) is not None]
    # "DistNetworkError: Connection reset by peer" is an echo.
    is_echo = any(signature.cause == "echo" for signature, _ in found)
    return next((each for each in found if not (is_echo and each[0].cause == "network")), None)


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
        return traceback.state != "message" or at - traceback.at <= 2 * AFTERWORD
    elif traceback.state == "frames":
        traceback.state, traceback.at = "message", at
        traceback.headlines.append(line)
        traceback.messages[-1].append(line)
    elif len(traceback.messages[-1]) < MESSAGE_LINES:
        traceback.messages[-1].append(line)
    else:
        return False
    return True
