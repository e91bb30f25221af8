"""What the soak measured, as the table in docs/failures.md."""

import os
from collections import defaultdict
from dataclasses import dataclass, field
from importlib.metadata import version
from statistics import median


@dataclass
class Result:
    """Of one arena. Times are in seconds."""

    planned: int
    recoveries: dict = field(default_factory=lambda: defaultdict(list))  # by the fault's kind and name
    bare: list = field(default_factory=list)
    resumes: list = field(default_factory=list)
    loads: list = field(default_factory=list)
    weights: str = "The run did not end"

    @property
    def healed(self):
        return sum(map(len, self.recoveries.values()))

    def cells(self):
        cells = {"Faults healed": f"{self.healed} of {self.planned}", "Final weights": self.weights}
        if not self.resumes:
            return cells
        target = 1.5 * median(self.bare) + median(self.resumes)
        timed = [each for (kind, _), times in self.recoveries.items() if kind != "Silence" for each in times]
        cells["Bare relaunch"] = _spread(self.bare)
        cells["Empty deferred task resumed"] = _spread(self.resumes)
        cells["**Target**"] = f"**{target:.1f} s**"
        if timed:
            within = sum(seconds <= target for seconds in timed)
            cells["**Crashes and evictions**"] = f"**{median(timed):.1f} s**; {within} of {len(timed)} within it"
        return cells


def markdown(results, seed):
    columns = [result.cells() for result in results.values()]
    rows = [["", *results], ["---"] * (len(results) + 1)]
    for label in dict.fromkeys(label for cells in columns for label in cells):
        rows.append([label, *(cells.get(label, "") for cells in columns)])
    for kind, name in sorted({fault for result in results.values() for fault in result.recoveries}):
        rows.append([f"{kind}: {name}", *(_spread(each.recoveries.get((kind, name))) for each in results.values())])
    load = max((load for result in results.values() for load in result.loads), default=0)
    setting = (
        f"Seed {seed}, Airflow {version('apache-airflow')}, {os.cpu_count()} cores, load average up to {load:.1f}."
    )
    return "\n".join([*(f"| {' | '.join(row)} |" for row in rows), "", setting])


def _spread(times):
    if not times:
        return ""
    others = f" ({len(times)} times, {min(times):.1f} to {max(times):.1f})" if times[1:] else ""
    return f"{median(times):.1f} s{others}"
