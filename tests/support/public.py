"""Everything that is public, found by looking at the package."""

import argparse
import inspect

import airflow_zernel
from airflow_zernel.cli import make_parser


def callables():
    """By the name that a user writes. Methods that Airflow defines are Airflow's to promise."""
    found = {}
    for name in airflow_zernel.__all__:
        value = getattr(airflow_zernel, name)
        if inspect.ismodule(value):
            found |= {f"{name}.{each}": getattr(value, each) for each in value.__all__}
        else:
            found[name] = value
            if name.endswith("Hook"):
                found |= {f"{name}.{each}": method for each, method in vars(value).items() if _is_public(each, method)}
    return found


def parameters(function):
    return [each for each in inspect.signature(function).parameters.values() if each.name != "self"]


def commands():
    """Each command's argparse actions, less `--help`."""
    [group] = [action for action in make_parser()._actions if isinstance(action, argparse._SubParsersAction)]
    return {name: parser._actions[1:] for name, parser in group.choices.items()}


def _is_public(name, value):
    return inspect.isfunction(value) and not name.startswith("_")
