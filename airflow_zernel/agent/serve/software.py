"""Whether a job's Python, launcher and working directory are there, on the host or in the job's image."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from airflow_zernel.agent.launchers import LAUNCHERS
from airflow_zernel.agent.serve.commands import ask

if TYPE_CHECKING:
    from airflow_zernel.agent.serve.commands import Answer
    from airflow_zernel.agent.serve.containers import Container

NO_LAUNCHER, NO_FOLDER = 77, 78
# It finds the launcher's package as `python -m` would, and does not import it.
_PROBE = f"""
import importlib.util, os, sys
package, cwd, path = sys.argv[1:]
try:
    os.chdir(os.path.expanduser(cwd))
except OSError:
    sys.exit({NO_FOLDER})
sys.path += path.split(os.pathsep)
sys.exit({NO_LAUNCHER} if package and not importlib.util.find_spec(package) else 0)
"""
_ADVICE = "Name the training environment's Python in python="

# Waiting tasks ask again every minute, and a container is dear to start.
_sound_images: set[str] = set()


def shortfall(plan: dict[str, Any], container: Container | None) -> str | None:
    """`setup` is not run here, since it may take long and change things. What it may provide is left to the node."""
    if container:
        problem = container.engine_problem()
        return f"container: {container.engine} {problem}" if problem else _in_image(plan, container)
    return None if plan["setup"] else _on_host(plan)


def _on_host(plan: dict[str, Any]) -> str | None:
    if not os.path.isdir(cwd := os.path.expanduser(plan["cwd"] or "/")):
        return f"cwd: there is no folder {cwd}."
    python = os.path.expanduser(plan["python"])
    may_come_with_the_code = not os.path.isabs(python) and os.sep in python
    if may_come_with_the_code or (plan["command"] and not _package(plan)):
        return None
    try:
        answer = ask([python, "-c", _PROBE, *_questions(plan)], 45, cwd=cwd, env={**os.environ, **plan["env"]})
    except OSError as error:
        return f"python: {python} cannot be run ({error.strerror}). {_ADVICE}, or activate it in setup."
    return _judge(answer, plan, python) if answer else f"python: {python} hangs. Is its file system mounted?"


def _in_image(plan: dict[str, Any], container: Container) -> str | None:
    """The agent needs the image's Python, and `cwd`, before `setup` has run."""
    package, cwd, path = _questions(plan)
    if plan["setup"] or "PATH" in plan["env"]:  # the ranks may get another Python than the agent
        package = ""
    if any(cwd.startswith(plan[name]) for name in ("checkpoint_dir", "log_dir") if plan[name]):  # mounted later
        cwd = "/"
    probe = [plan["python"], "-c", _PROBE, package, cwd, path]
    key = repr([container.engine, container.image, container.arguments, probe])
    if key in _sound_images or (answer := container.probe(probe)) is None:
        return None
    if not answer.code:
        _sound_images.add(key)
    return _judge(answer, plan, plan["python"], f" in {container.image}")


def _judge(answer: Answer, plan: dict[str, Any], python: str, where: str = "") -> str | None:
    if answer.code == NO_FOLDER:
        return f"cwd: there is no folder {plan['cwd']}{where} that this login may enter."
    if answer.code == NO_LAUNCHER:
        lack = f"{python}{where} has no {_package(plan)}, which {plan['launcher']} needs"
        return f"launcher: {lack}. {_ADVICE}, or install it."
    return f"python: {python} does not start{where}: {answer.complaint}" if answer.code else None


def _questions(plan: dict[str, Any]) -> list[str]:
    return [_package(plan), plan["cwd"] or "/", plan["env"].get("PYTHONPATH", "")]


def _package(plan: dict[str, Any]) -> str:
    return (LAUNCHERS[plan["launcher"]].module or "").partition(".")[0]
