"""Print what the agent's code finds in some folders. This runs under each Python that a node may have."""

import json
import sys
from pathlib import Path

from airflow_zernel.agent.checkpoints import layouts


def search(path):
    """A stand-in for the agent's search: top down, and never inside what is recognised."""
    if checkpoint := layouts.recognise(path):
        return [checkpoint]
    inside = sorted(path.iterdir()) if path.is_dir() else []
    return [found for each in inside if not each.name.startswith(".") for found in search(each)]


def describe(checkpoint, root):
    return {
        "source": str(checkpoint.source.relative_to(root)),
        "path": str(checkpoint.path.relative_to(root)),
        "layout": checkpoint.layout,
        "step": checkpoint.step,
        "is_whole": checkpoint.is_whole(),
    }


if __name__ == "__main__":
    print(json.dumps([[describe(each, root) for each in search(root)] for root in map(Path, sys.argv[1:])]))
