"""Reads a task's log files: one for each try, and one for each triggerer that served it."""

import json

ROUTINE_FIELDS = {"timestamp", "level", "event", "logger", "filename", "lineno", "error_detail"}
IDENTITY_FIELDS = {"dag_id", "run_id", "task_id", "map_index", "try_number", "ti_id"}


def records(folder, try_number=None):
    found = []
    for file in sorted(folder.glob(f"attempt={try_number or '*'}.log*")):
        *whole_lines, _unfinished = file.read_text(errors="replace").split("\n")
        found += map(_parse, whole_lines)
    return sorted(found, key=lambda record: record.get("timestamp", ""))


def text(folder, try_number=None):
    return "".join(f"{_render(record)}\n" for record in records(folder, try_number))


def _parse(line):
    try:
        return json.loads(line)
    except ValueError:  # A writer was killed in the middle of the line.
        return {"event": line}


def _render(record):
    extras = [f"{key}={value}" for key, value in record.items() if key not in ROUTINE_FIELDS | IDENTITY_FIELDS]
    lines = [" ".join([str(record.get("event", "")), *extras])]
    for error in reversed(record.get("error_detail") or []):
        lines += [f"  {frame['filename']}:{frame['lineno']} in {frame['name']}" for frame in error["frames"]]
        lines.append(f"{error['exc_type']}: {error['exc_value']}")
    return "\n".join(lines)
