"""The script of a `@task.zernel_train` job. It runs on the nodes: standard library only, Python 3.8+."""

from __future__ import annotations

import json
import linecache
import os
import sys
import traceback
from pathlib import Path
from typing import Any


def _define(call: dict[str, Any], namespace: dict[str, Any]) -> None:
    """Run each piece at its own lines of the DAG file, and let tracebacks and `inspect` find those lines."""
    lines: dict[int, str] = {}
    for first, text in call["pieces"]:
        lines.update(enumerate(text.split("\n"), first))
    listing = [lines.get(number, "") + "\n" for number in range(1, max(lines) + 1)]
    linecache.cache[call["file"]] = (0, None, listing, call["file"])
    exec(call["constants"], namespace)
    for first, text in call["pieces"]:
        opening = "\n" * (first - 2) + "if True:\n" if text[0].isspace() else "\n" * (first - 1)
        exec(compile(opening + text, call["file"], "exec"), namespace)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _report(kind: type[BaseException], error: BaseException, trace: Any) -> None:
    """Python's own report reads lines from disk, where the DAG file is not, and would begin in this file."""
    while trace and trace.tb_next and trace.tb_frame.f_code.co_filename == _report.__code__.co_filename:
        trace = trace.tb_next
    traceback.print_exception(kind, error, trace)


def _main() -> None:
    """The function gets a `__main__` of its own, so that its names cannot clash with those here."""
    call = json.loads(Path(__file__).with_name("call.json").read_bytes())
    sys.path.insert(0, os.getcwd())  # for what `code` ships
    sys.excepthook = _report
    module = sys.modules[__name__] = type(sys)(__name__)
    module.__file__ = __file__  # `multiprocessing` runs this again in a spawned worker, to find the same names
    _define(call, vars(module))
    if __name__ != "__main__":
        globals().update(vars(module))
        return
    value = getattr(module, call["function"])(*call["args"], **call["kwargs"])
    if value is not None and os.environ.get("RANK", os.environ["NODE_RANK"]) == "0":
        Path(os.environ["ZERNEL_RESULT_FILE"]).write_text(json.dumps(value, default=_plain), encoding="ascii")


_main()
