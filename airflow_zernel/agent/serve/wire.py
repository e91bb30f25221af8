"""A message is a line of JSON and then `size` raw bytes, so that uploads and output need no encoding.

    {"id": 7, "op": "code.put", "args": {...}, "size": 2097152}
    {"id": 7, "result": ...}  or  {"id": 7, "error": "for people"}

Both ends always come from the same release: each worker brings its own agent.
"""

from __future__ import annotations

import json
from typing import Any, NamedTuple

# It starts each line of the opening exchange, which tells them from whatever a login shell prints.
MARKER = "airflow-zernel:"


class Reply(NamedTuple):
    result: Any
    data: bytes = b""


class Declined(Exception):
    """A request cannot be met, for a reason that is written for the task's log."""


def encode(header: dict[str, Any], data: bytes = b"") -> bytes:
    return json.dumps({**header, "size": len(data)}).encode() + b"\n" + data
