"""Keeps `airflow_zernel.training` importable for a launch script that replaces PYTHONPATH.

Python then has only one place left that we can write to: the folder of the script that it runs.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from airflow_zernel.agent.script.models import NOT_OUTPUT

STUB_NAME = "airflow_zernel.py"
STUB = '"""Leads to the package that came with the job, whatever PYTHONPATH says."""\n\n__path__ = [{path!r}]\n'
SOURCES = ("", ".py", ".sh", ".bash", ".env", ".mk")
MAX_SOURCE_BYTES = 2**20


def add_stubs(root: Path, command: list[str], zipapp: str) -> list[Path]:
    """Return the stubs that were written. There are none unless the code both imports the package and sets the path."""
    text = os.fsencode(" ".join(command))
    imports, sets_path = b"airflow_zernel" in text, b"PYTHONPATH" in text
    starts = {root}  # where a program may start
    for folder, children, names in os.walk(root):
        is_environment = "pyvenv.cfg" in names or "conda-meta" in children
        children[:] = [] if is_environment else [name for name in children if not NOT_OUTPUT.fullmatch(name)]
        for file in (Path(folder, name) for name in names if os.path.splitext(name)[1] in SOURCES):
            with contextlib.suppress(OSError):
                text = file.read_bytes() if file.is_file() and file.stat().st_size <= MAX_SOURCE_BYTES else b""
                imports, sets_path = imports or b"airflow_zernel" in text, sets_path or b"PYTHONPATH" in text
                may_start = "__init__.py" not in names or b"__main__" in text or b"airflow_zernel" in text
                starts |= {file.parent} if file.suffix == ".py" and may_start else set()
    stubs = [folder / STUB_NAME for folder in sorted(starts) if imports and sets_path]
    stubs = [stub for stub in stubs if not stub.exists()]
    for stub in stubs:
        stub.write_text(STUB.format(path=os.path.join(zipapp, "airflow_zernel")), "utf-8")
    return stubs
