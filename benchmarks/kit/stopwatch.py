"""Time an operator's `execute` on a real worker."""

import json
import time
from pathlib import Path

from benchmarks.kit.usage import cpu_seconds


def stopwatch(folder, others=()):
    """An operator's arguments that note the clocks just before and after `execute`. `others` are process ids."""

    def note(name, context, clocks):
        file = Path(folder, f"{context['run_id']}.{name}")
        if not file.exists():  # Airflow calls `pre_execute` again after a deferral
            file.write_text(json.dumps(clocks))

    def before(context):
        note("before", context, {"others": cpu_seconds(others), "own": time.process_time(), "wall": time.time()})

    def after(context, result):
        note("after", context, {"wall": time.time(), "own": time.process_time(), "others": cpu_seconds(others)})

    return {"pre_execute": before, "post_execute": after}
