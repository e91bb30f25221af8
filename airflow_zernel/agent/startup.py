"""Runs as `sitecustomize` in every Python that a rank starts."""

from __future__ import annotations


def on_interpreter_start() -> None:
    import importlib.machinery
    import importlib.util
    import os
    import sys

    # Ours hides the environment's own `sitecustomize`, which must still run.
    zipapp = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", [path for path in sys.path if path != zipapp])
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))
