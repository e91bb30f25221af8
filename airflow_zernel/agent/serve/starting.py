"""Start a node's agent so that it outlives the channel."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
from typing import TYPE_CHECKING, Any, NamedTuple

from airflow_zernel.agent.peers import network
from airflow_zernel.agent.serve import processes
from airflow_zernel.agent.serve.disk import write_json
from airflow_zernel.agent.serve.node import Link, Start

if TYPE_CHECKING:
    from collections.abc import Callable
    from pathlib import Path

    from airflow_zernel.agent.serve.containers import Container
    from airflow_zernel.agent.serve.gpus import Gpu, Lease
    from airflow_zernel.agent.serve.node import Node


class Order(NamedTuple):
    """What the worker asks for."""

    plan: dict[str, Any]  # less what only the host knows
    secrets: dict[str, str]
    token: str
    code: Path | None
    container: Container | None
    loopback: bool  # every node is on this machine


def start_agent(node: Node, order: Order, leases: list[Lease], zipapp: bytes, on_exit: Callable[[], None]) -> Link:
    plan = _completed(node, order, [lease.gpu for lease in leases])
    with contextlib.ExitStack() as stack:
        alive = node.sign_of_life()
        stack.callback(os.close, alive)
        inherited = [lease.holder.fileno() for lease in leases]
        if not order.container:
            plan["held_fds"] = list(inherited)
        if plan["node"] == 0 and plan["nodes"] > 1:
            listener = stack.enter_context(_listen(order.loopback))
            plan["link_port"] = listener.getsockname()[1]
            plan["leader"] = ["127.0.0.1"] if order.loopback else network.addresses(plan["interface"])
            if order.container:  # an engine passes no socket on, so the agent binds the port again
                listener.close()
            else:
                plan["link_fd"] = listener.fileno()
                inherited.append(listener.fileno())
        command = _prepare(node, order, plan, [lease.gpu for lease in leases], zipapp)
        link = Link(token=order.token, addresses=plan["leader"], port=plan["link_port"])
        # Noted first: if we die now, the node counts as lost, and is never started twice.
        write_json(node.start_file, Start(boot=processes.boot_id(), link=link, container=order.container))
        agent = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=stack.enter_context(node.events.open("ab")),
            stderr=subprocess.STDOUT,
            env={**os.environ, processes.VARIABLE: str(node.folder)},
            cwd=node.folder,
            pass_fds=[alive, *inherited],
            start_new_session=True,
        )
    assert agent.stdin
    with contextlib.suppress(BrokenPipeError), agent.stdin:
        agent.stdin.write(json.dumps({"token": order.token, "env": order.secrets}).encode())
    threading.Thread(target=_reap, args=(agent, on_exit), daemon=True).start()
    return link


def _listen(loopback: bool) -> socket.socket:
    return socket.create_server(("127.0.0.1", 0), backlog=1024) if loopback else network.listen(0)


def _completed(node: Node, order: Order, gpus: list[Gpu]) -> dict[str, Any]:
    plan = {
        **order.plan,
        "folder": str(node.folder),
        "code": [str(order.code)] if order.code else [],
        "status_file": str(node.status_file),
        "stop_file": str(node.stop_file),
    }
    if gpus:
        # Some libraries take only numbers. In this order, they are nvidia-smi's.
        numbered = plan["env"].get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        numbers = range(len(gpus)) if order.container and order.container.hides_gpus else [gpu.number for gpu in gpus]
        names = [gpu.uuid if gpu.uuid and not numbered else str(number) for gpu, number in zip(gpus, numbers)]
        plan["node_env"] = {"CUDA_VISIBLE_DEVICES": ",".join(names), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    elif "CUDA_VISIBLE_DEVICES" not in plan["env"]:
        plan["node_env"] = {"CUDA_VISIBLE_DEVICES": ""}  # frameworks take any card they see, leased or not
    return plan


def _prepare(node: Node, order: Order, plan: dict[str, Any], gpus: list[Gpu], zipapp: bytes) -> list[str]:
    """Fill the node's folder, and return the command that runs it."""
    mounts = list(plan["code"])
    for name in ("checkpoint_dir", "log_dir"):
        if order.container and (plan[name] or "").startswith(("/", "~")):
            plan[name] = os.path.expanduser(plan[name])
            os.makedirs(plan[name], exist_ok=True)
            mounts.append(plan[name])
    agent, plan_file = node.folder / "agent.pyz", node.folder / "plan.json"
    agent.write_bytes(zipapp)  # its own, so that no upgrade or pruning touches a running job
    plan_file.write_text(json.dumps(plan))
    if not order.container:
        return [sys.executable, str(agent), "run", str(plan_file)]
    inside = [plan["python"], str(agent), "serve", "inside", str(plan_file), *(gpu.name for gpu in gpus)]
    return order.container.command(inside, node.folder, mounts, gpus)


def _reap(agent: subprocess.Popen[bytes], on_exit: Callable[[], None]) -> None:
    agent.wait()
    on_exit()
