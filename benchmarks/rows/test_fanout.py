"""Submitting to 32 hosts, beside submitting to 2."""

import json
import os
from operator import itemgetter
from statistics import median

from benchmarks.kit.dags import OURS, on_hosts, write_dag
from benchmarks.kit.table import beside, spread
from benchmarks.kit.usage import init_of
from tests.support.waiting import wait_until


def test_fanout(stack, hosts, table, scaled, tmp_path):
    many, repeats = scaled(32, least=3), scaled(3)
    assert len(hosts.names) >= many, f"this needs a bed with TESTBED_HOSTS={many}"
    few, most = (submissions(stack, hosts, count, repeats, tmp_path) for count in (2, many))

    for name, read in {"less their CPU time": less_the_hosts, "the worker's CPU time": itemgetter("own")}.items():
        of_few, of_most = list(map(read, few)), list(map(read, most))
        ratio = median(of_most) / median(of_few)
        figure, two = f"{spread(of_most)}: {ratio:.1f} times", beside({"2 hosts": of_few})
        table.add(f"Submitting to {many} hosts, {name}", figure, two, "3 times", ratio <= 3)
    for clock, name in {"wall": "on the clock", "others": "the hosts' CPU time"}.items():
        two = beside({"2 hosts": [each[clock] for each in few]})
        table.add(f"Submitting to {many} hosts, {name}", spread([each[clock] for each in most]), two)


def less_the_hosts(clocks):
    """All hosts share this machine's cores. This takes off the least time that their work can have filled."""
    return max(clocks["own"], clocks["wall"] - clocks["others"] / os.cpu_count())


def submissions(airflow, hosts, count, repeats, folder):
    """What `execute` took by each clock. With `wait_for_completion=False` it returns once every node is started."""
    servers = [init_of(name) for name in hosts.names[:count]]
    arguments = {"command": ["true"], "nodes": count, "wait_for_completion": False, **on_hosts(hosts, count)}
    dag = write_dag(airflow, OURS, arguments, stopwatch=[str(folder), [each.pid for each in servers]])

    def submit():
        name = dag.trigger().wait().run_id
        wait_until(lambda: all(len(each.children()) <= 2 for each in servers), "the agents to end", 120)
        before, after = (json.loads((folder / f"{name}.{when}").read_text()) for when in ("before", "after"))
        return {clock: after[clock] - before[clock] for clock in before}

    return [submit() for _ in range(repeats)]
