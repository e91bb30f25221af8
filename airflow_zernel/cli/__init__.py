"""The `airflow-zernel` command. Like `airflow`, it runs where Airflow's configuration and database are."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from airflow_zernel.bridge.process import act_as_server
from airflow_zernel.cli import cancel, doctor, gc, listing, logs, plan
from airflow_zernel.core.errors import ZernelError
from airflow_zernel.provider import VERSION

COMMANDS = {"plan": plan, "list": listing, "logs": logs, "cancel": cancel, "gc": gc, "doctor": doctor}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="airflow-zernel", description="See and manage training jobs.")
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    return parser


def main(words: Sequence[str] | None = None) -> int:
    arguments = make_parser().parse_args(words)
    act_as_server()
    try:
        return int(COMMANDS[arguments.command].run(arguments))
    except ZernelError as error:
        print(f"airflow-zernel: {error}", file=sys.stderr)
        return 1
    except (KeyboardInterrupt, BrokenPipeError):
        return 130
