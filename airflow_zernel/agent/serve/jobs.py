"""Start, watch, stop and remove the nodes on this host."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow_zernel.agent.protocol import ENDED
from airflow_zernel.agent.serve import processes
from airflow_zernel.agent.serve.changes import Changes
from airflow_zernel.agent.serve.containers import Container
from airflow_zernel.agent.serve.disk import private_folder, read_json, write_json
from airflow_zernel.agent.serve.gpus import release
from airflow_zernel.agent.serve.node import Link, Node, Sight, Start
from airflow_zernel.agent.serve.starting import Order, start_agent
from airflow_zernel.agent.serve.wire import Declined, Reply

if TYPE_CHECKING:
    from airflow_zernel.agent.serve.bundles import Bundles
    from airflow_zernel.agent.serve.gpus import Gpus
    from airflow_zernel.agent.serve.records import Records

POLL_SECONDS = 25


class Jobs:
    def __init__(self, state: Path, records: Records, bundles: Bundles, gpus: Gpus, zipapp: bytes) -> None:
        self.folder = private_folder(state / "jobs")
        self._records, self._bundles, self._gpus, self._zipapp = records, bundles, gpus, zipapp
        self._changes = Changes()

    def start(
        self,
        name: str,
        plan: dict[str, Any],
        secrets: dict[str, str],
        token: str,
        code: str | None,
        container: list[Any] | None,
        loopback: bool,
        gpus: list[int] | None,
    ) -> Link | None:
        """Return the link that the node has, whoever started it, or None if it will never run."""
        slot, generation, wanted = plan["job"], plan["generation"], plan["gpus_per_node"]
        node = Node(self.folder / slot / name)
        bundle = self._bundles.path(code) if code else None
        order = Order(plan, secrets, token, bundle, Container(*container) if container else None, loopback)
        with node.deciding():
            if start := node.start():
                return start["link"]
            # A worker that was frozen can come long after the stop file has been cleaned up.
            copy = self._records.read(slot)
            if node.stop_file.exists() or (copy and copy["startable"] != generation):
                node.stop_file.touch()
                return None
            leases = self._gpus.claim(f"{slot}-{generation}", gpus, wanted) if wanted else []
            try:
                if len(leases) < wanted:
                    write_json(node.start_file, Start(boot=processes.boot_id(), link=None, container=None))
                    return None
                return start_agent(node, order, leases, self._zipapp, lambda: self._changes.wake(node))
            finally:
                release(leases)

    def stop(self, slot: str, name: str) -> None:
        node = Node(self.folder / slot / name)
        node.stop()
        self._gpus.release(f"{slot}-{_generation(node.folder)}")
        self._changes.wake(node)

    def watch(self, slot: str, name: str, offset: int, known: Sight | None) -> Reply:
        """Answer as soon as the node has printed past `offset`, or looks other than `known`."""
        node, deadline = Node(self.folder / slot / name), time.monotonic() + POLL_SECONDS
        while True:
            signature, sight = node.signature(), node.look()
            data, more = node.output(offset, ended=sight["state"] == "ended")
            if more and sight["state"] == "ended":
                sight = Sight(state="up", status=sight["status"], loss=None)
            # As text, since a metric that is NaN would never equal itself.
            if data or repr(sight) != repr(known) or time.monotonic() > deadline:
                return Reply(sight, data)
            leaving = sight["state"] == "up" and sight["status"] and sight["status"].get("state") in ENDED
            self._changes.wait(node, signature, 0.01 if leaving else 1)

    def clear(self, slot: str, generation: int) -> None:
        """End whatever is left on this host of a slot's generations up to this one."""

        def is_old(folder: Path) -> bool:
            return folder.parent == self.folder / slot and _generation(folder) <= generation

        gone = True
        for node in self.nodes(slot):
            if is_old(node.folder) and (read_json(node.status_file) or {}).get("state") not in ENDED:
                with contextlib.suppress(FileNotFoundError):  # a host that shares the folder has just removed it
                    node.stop_file.touch()
                gone = node.kill() and gone
        if not (processes.kill(is_old) and gone):
            raise Declined(f"an earlier run of {slot} is still there and cannot be killed. It may need a reboot.")

    def remove(self, slot: str, generation: int) -> None:
        if nodes := [node for node in self.nodes(slot) if _generation(node.folder) <= generation]:
            self.clear(slot, generation)
        for node in nodes:
            _delete(node.folder)
        with contextlib.suppress(OSError):
            (self.folder / slot).rmdir()

    def nodes(self, slot: str) -> list[Node]:
        try:
            return [Node(folder) for folder in (self.folder / slot).glob("[0-9]*-[0-9]*")]
        except FileNotFoundError:
            return []


def _generation(folder: Path) -> int:
    return int(folder.name.partition("-")[0])


def _delete(folder: Path) -> None:
    """Tools such as Go and Bazel leave folders that their owner may not write to."""
    for parent, children, _ in os.walk(folder):
        for child in (Path(parent, name) for name in children):
            with contextlib.suppress(OSError):
                if not child.is_symlink():
                    child.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)
