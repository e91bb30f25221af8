"""One job of 200 simulated nodes that prints 10 million lines, and a tenth of that, followed by a real triggerer."""

import re
import time
from collections import namedtuple

from benchmarks.kit.kubelet import LINES_PER_EVENT
from benchmarks.kit.usage import forget_peak_memory, peak_memory

Flood = namedtuple("Flood", "lines seconds megabytes stall logged")
# What "flat" and "linear" allow, for ten times the lines.
MAX_MEMORY, MAX_TIME = 1.1, 12


def test_flood(new_crowd, node, cluster, table, scaled):
    nodes, each = scaled(200), scaled(5000 // LINES_PER_EVENT) * LINES_PER_EVENT
    tenth, full = (flood(new_crowd(1), node, cluster, nodes, lines) for lines in (each, 10 * each))

    job, small = f"{nodes} nodes, {full.lines:,} lines (simulated)", f"{tenth.lines:,} lines"
    growth, slowing = full.megabytes / tenth.megabytes, full.seconds / tenth.seconds
    memory, seconds = f"{full.megabytes:.0f} MB: {growth:.2f} times", f"{full.seconds:.1f} s: {slowing:.1f} times"
    flat, linear = f"flat: {MAX_MEMORY} times", f"linear: {MAX_TIME} times"
    table.add(f"{job}: peak memory", memory, f"{small}: {tenth.megabytes:.0f} MB", flat, growth <= MAX_MEMORY)
    table.add(f"{job}: time", seconds, f"{small}: {tenth.seconds:.1f} s", linear, slowing <= MAX_TIME)
    table.add(f"{job}: longest stall", full.stall.profile(), f"{small}: {tenth.stall}")
    table.add(f"{job}: in the live log, with the rest counted", f"{full.logged:,}", f"{small}: {tenth.logged:,}")


def flood(crowd, node, cluster, nodes, lines_each):
    namespace = cluster.new_namespace()
    triggers = crowd.start_jobs({**node.arguments(cluster.conn_id, namespace), "nodes": nodes})
    node.wait_for_jobs(namespace, nodes)
    crowd.renew_triggerer()
    crowd.defer(triggers, until="is now running")
    forget_peak_memory(crowd.runner)

    began = time.time()
    node.finish(namespace, lines_each)
    assert crowd.wait_for_events(1, timeout=400), crowd.log(0)[-3000:]
    crowd.wait_for_logs("has ended", [0])
    seconds, log = time.time() - began, crowd.log(0)
    logged, counted = log.count("] loss "), sum(map(int, re.findall(r"(\d+) lines left out", log)))
    assert crowd.states() == ["succeeded"]
    assert logged + counted == nodes * lines_each, "lines were lost silently, or repeated"
    return Flood(nodes * lines_each, seconds, peak_memory(crowd.runner) / 1e6, crowd.longest_stall(began), logged)
