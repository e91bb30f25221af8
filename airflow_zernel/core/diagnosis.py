"""Say why a generation is ending, from what its nodes and their platform report.

One failure makes many: every other rank soon dies of it. So evidence is ranked by its kind, and never by when it came,
which would need clocks that agree and would often put an echo first.
"""

from __future__ import annotations

import re
import signal
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from airflow_zernel.agent.processes import describe
from airflow_zernel.agent.protocol import ENDED, Ending, Exit, Status
from airflow_zernel.core import lastwords, stalls
from airflow_zernel.core.advice import ADVICE
from airflow_zernel.core.facts import Node, Snapshot
from airflow_zernel.core.lastwords import LastWords
from airflow_zernel.core.record import Diagnosis, Record
from airflow_zernel.core.spec import Cause

LONGEST_MESSAGE = 12_000
# The agent itself decided these, so there is nothing to find out.
DECIDED: dict[str, Cause] = {"bad_spec": "bad_spec", "timeout": "timeout", "diverged": "diverged"}
WORKER_KILLED = re.compile(r"killed by signal: Killed|exited unexpectedly|SIGKILL")
GPU_TROUBLE = re.compile(r"(?i)cuda|nccl|cublas|cudnn")
OBEYED = re.compile(r"KeyboardInterrupt|SystemExit|SignalException|SIGTERM|signal: Terminated")
HINTS: dict[int | None, str] = {
    signal.SIGKILL: "Something killed it. That is often the kernel, for want of memory: see the host's kernel log.",
    signal.SIGSEGV: 'Native code crashed. env={"PYTHONFAULTHANDLER": "1"} shows the line of Python that called it.',
    signal.SIGBUS: "That is often a full /dev/shm, or a mapped file that was cut short.",
}


def is_troubled(snapshot: Snapshot) -> bool:
    """Whether the generation can no longer succeed. A node that cannot be reached is no sign of that."""
    return snapshot.fault is not None or any(
        node.fault or node.presence in ("ended", "vanished") or node.state in ("stopping", "failed", "stopped")
        for node in snapshot.nodes
    )


def diagnose(record: Record, snapshot: Snapshot) -> Diagnosis:
    diagnosis = next(_Case(record, snapshot).explanations())
    message = diagnosis.message
    if len(message) > LONGEST_MESSAGE:
        message = f"{message[: LONGEST_MESSAGE // 3]}\n...\n{message[-LONGEST_MESSAGE // 2 :]}"
    return diagnosis.but(message=message, advice=diagnosis.advice or ADVICE[diagnosis.cause])


@dataclass(frozen=True)
class _Failure:
    """A process that did not exit 0: a rank, a launcher or `setup`."""

    who: str
    node: Node
    exit: Exit
    words: LastWords

    @property
    def status(self) -> Status:
        return self.node.status or {}

    @property
    def signal(self) -> int | None:
        """A shell, or a container, gives a signal as 128 more."""
        code = self.exit["code"]
        return -code if code < 0 else code - 128 if 128 < code < 160 else None

    def diagnosis(self, cause: Cause, advice: str = "", remark: str = "") -> Diagnosis:
        words, ending = self.words, f"{self.who} {describe(self.exit['code'])}"
        heading = f"{ending}: {words.headline.strip()}" if words.headline else f"{ending}."
        shown = words.lines if words.is_traceback or not words.lines else ["Its last lines:", *words.lines]
        rank = words.rank if self.exit["rank"] is None else self.exit["rank"]
        message = "\n".join([f"{remark} {heading}".lstrip(), *shown]).rstrip()
        return Diagnosis(cause=cause, rank=rank, host=self.node.host, message=message, advice=advice)


class _Case:
    def __init__(self, record: Record, snapshot: Snapshot) -> None:
        self._record, self._snapshot, self._signatures = record, snapshot, record.all_signatures
        self._nodes = {node.index: node for node in snapshot.nodes}
        self._endings = [status["ending"] for status in snapshot.statuses if "ending" in status]

    def explanations(self) -> Iterator[Diagnosis]:
        """The most telling first."""
        faults, stop = list(self._faults()), self._record.stop
        untold = [failure for failure in self._failures if not failure.exit["told"]]
        yield from (fault for fault in faults if fault.cause != "unknown")
        yield from filter(None, map(self._evident_cause, untold))
        yield from self._decisions()
        yield from (each.diagnosis("user_error") for each in untold if not (each.signal or each.words.is_secondary))
        if stop is None or stop.diagnosis.cause == "preempted":  # a later signal is probably our own
            yield from self._said("signalled", "preempted")
        yield from self._losses()
        yield from (each.diagnosis("unknown", HINTS.get(each.signal, "")) for each in untold if self._is_mute(each))
        yield from faults
        yield from self._interrupted_failures()
        yield from self._said("join_timeout", "network")
        yield from self._secondary_failures([failure for failure in untold if failure.words.is_secondary])
        if stop:  # the evidence may have gone with the pods
            yield stop.diagnosis
        yield from self._said("requested", "cancelled")
        yield from self._said("signalled", "preempted")
        yield Diagnosis(cause="unknown", message="A node ended without saying why.")

    @cached_property
    def _failures(self) -> list[_Failure]:
        """Those of the node that most nodes heard from first come first."""
        origins = Counter(ending["node"] for ending in self._endings)
        nodes = sorted(self._snapshot.nodes, key=lambda node: -origins[node.index])
        exits = [(node, each, "") for node in nodes for each in (node.status or {}).get("exits", ())]
        for ending in {ending["node"]: ending for ending in self._endings}.values():
            node = self._nodes.get(ending["node"])
            is_known = ending["reason"] == "rank_failed" and node and (node.status or {}).get("exits")
            if node and "code" in ending and not is_known:
                relayed = Exit(rank=ending.get("rank"), code=ending["code"], told=False, tail=ending["tail"])
                exits.append((node, relayed, ending["reason"]))
        return [self._failure(*each) for each in exits]

    def _failure(self, node: Node, exit_: Exit, reason: str) -> _Failure:
        who = {"setup_failed": "setup", "launcher_failed": self._record.spec.launcher_name}.get(reason)
        if exit_["rank"] is not None:
            who = f"Rank {exit_['rank']}"
        who = who or (f"Pod {node.pod}" if node.pod else f"The command on node {node.index}")
        code = exit_["code"]
        if code in (-signal.SIGKILL, 128 + signal.SIGKILL):  # it had no last words, whatever it was saying
            return _Failure(who, node, exit_, LastWords(exit_["tail"][-lastwords.PLAIN_LINES :]))
        return _Failure(who, node, exit_, lastwords.read(exit_["tail"], self._signatures, crashed=not 0 < code < 128))

    def _faults(self) -> Iterator[Diagnosis]:
        """When one pod fails, a controller may delete the others, so a preemption comes last."""
        job, stop = self._snapshot.fault, self._record.stop
        if job and stop and job.message == stop.diagnosis.message:
            yield stop.diagnosis
        elif job:
            yield Diagnosis(cause=job.cause, message=job.message, advice=job.advice)
        faults = [(node.fault, node.host) for node in self._snapshot.nodes if node.fault]
        for fault, host in sorted(faults, key=lambda each: each[0].cause == "preempted"):
            yield Diagnosis(cause=fault.cause, host=host, message=fault.message, advice=fault.advice)

    def _evident_cause(self, failure: _Failure) -> Diagnosis | None:
        words, signature = failure.words, failure.words.signature
        text = "\n".join(line for line in words.lines if not (words.is_traceback and line.startswith(" ")))
        if failure.status.get("oom_kills") and (failure.signal == signal.SIGKILL or WORKER_KILLED.search(text)):
            return failure.diagnosis("host_out_of_memory", remark="The kernel killed a process for want of memory.")
        if GPU_TROUBLE.search(text) and (xid := self._xid(failure.node)):
            return failure.diagnosis(xid.cause, xid.advice, xid.message)
        if signature and signature.cause != "echo" and not words.is_secondary:
            return failure.diagnosis(signature.cause, signature.advice)
        return None

    def _xid(self, node: Node) -> Diagnosis | None:
        for signature in self._signatures:
            if signature.cause != "echo" and (line := signature.find((node.status or {}).get("xids", []))):
                message = f'The kernel logged "{line}".'
                return Diagnosis(cause=signature.cause, host=node.host, message=message, advice=signature.advice)
        return None

    def _decisions(self) -> Iterator[Diagnosis]:
        for ending in self._endings:
            if ending["reason"] in DECIDED:
                yield self._of(ending, DECIDED[ending["reason"]])
            elif ending["reason"] == "stalled":
                yield from filter(None, map(self._xid, self._snapshot.nodes))
                yield stalls.explain(self._snapshot, ending["message"])
            elif ending["reason"] == "agent_failed":
                known = lastwords.read([ending["message"]], self._signatures).signature
                yield self._of(ending, known.cause if known and known.cause != "echo" else "unknown")

    def _said(self, reason: str, cause: Cause) -> Iterator[Diagnosis]:
        return (self._of(ending, cause) for ending in self._endings if ending["reason"] == reason)

    def _of(self, ending: Ending, cause: Cause) -> Diagnosis:
        message = "\n".join([ending["message"], *ending["tail"][-lastwords.PLAIN_LINES :]])
        return Diagnosis(cause=cause, rank=ending.get("rank"), host=self._host(ending["node"]), message=message)

    def _host(self, index: int | None) -> str | None:
        return self._nodes[index].host if index in self._nodes else None

    def _losses(self) -> Iterator[Diagnosis]:
        """Each side of a partition blames the other. The lost one is the one that is silent, or that most blame."""
        losses = {ending["peer"]: ending for ending in self._endings if ending["reason"] == "peer_lost"}
        heard = {ending["node"] for ending in self._endings if ending["reason"] != "peer_lost"}
        for node in self._snapshot.nodes:
            is_silent = node.presence in ("unreachable", "vanished") and node.state not in ENDED
            if is_silent and (node.index in losses or (node.index not in heard and self._is_peer_missed)):
                said = losses[node.index]["message"] if node.index in losses else f"Node {node.index} has gone silent."
                yield Diagnosis(cause="node_lost", host=node.host, message=said)
        votes = Counter(ending["peer"] for ending in self._endings if ending["reason"] == "peer_lost")
        blamed_before = [restart.host for restart in self._record.restarts[-1:]]
        # In a tie, try the side that was not tried last time.
        for peer in sorted(losses, key=lambda peer: (-votes[peer], self._host(peer) in blamed_before, -(peer or 0))):
            yield Diagnosis(cause="node_lost", host=self._host(peer), message=losses[peer]["message"])

    @cached_property
    def _is_peer_missed(self) -> bool:
        """Otherwise, that Airflow cannot reach a node has nothing to do with the failure."""
        untold = [failure for failure in self._failures if not failure.exit["told"]]
        if untold:
            return all(failure.words.is_secondary for failure in untold)
        if self._endings:
            return any(ending["reason"] in ("join_timeout", "peer_lost") for ending in self._endings)
        return self._record.stop is None

    @staticmethod
    def _is_mute(failure: _Failure) -> bool:
        return failure.signal is not None and not failure.words.is_secondary

    def _interrupted_failures(self) -> Iterator[Diagnosis]:
        """A rank that had already printed its traceback when it was told to stop."""
        is_blamed = any(ending["reason"] == "rank_failed" for ending in self._endings)
        for failure in self._failures if is_blamed else ():
            words = failure.words
            if words.is_traceback and not words.is_secondary and not OBEYED.search(words.headline or ""):
                yield self._evident_cause(failure) or failure.diagnosis("user_error")

    def _secondary_failures(self, failures: list[_Failure]) -> Iterator[Diagnosis]:
        if not failures:
            return
        yield from filter(None, map(self._xid, self._snapshot.nodes))
        for node in self._snapshot.nodes:
            for rank in (node.status or {}).get("finished", ()):
                remark = f"Rank {rank} exited with code 0 while others still needed it."
                advice = "Give every rank the same number of steps, and let all reach each collective call."
                yield failures[0].diagnosis("user_error", advice, remark).but(rank=rank, host=node.host)
        for failure in failures:
            if failure.words.signature and failure.words.signature.cause == "network":
                yield failure.diagnosis("network", failure.words.signature.advice)
        # If ranks on two nodes each saw the other hang up, something between them did.
        yield failures[0].diagnosis("network" if len({each.node.index for each in failures}) > 1 else "unknown")
