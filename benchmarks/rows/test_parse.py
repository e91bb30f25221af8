"""What importing and constructing an operator adds to the parse of a DAG file."""

import sys
from statistics import median

from benchmarks.kit.dags import MODULES, OURS
from benchmarks.kit.table import beside, spread
from tests.support.commands import run_command

ARGUMENTS = {
    OURS: "script='train.py', image='trainer', target=targets.kubernetes()",
    "KubernetesPodOperator": "cmds=['python', 'train.py'], image='trainer'",
    "KubernetesJobOperator": "cmds=['python', 'train.py'], image='trainer'",
    "SSHRemoteJobOperator": "command='python train.py', ssh_conn_id='ssh_default'",
}
# Any DAG with a task pays for what comes before the clock starts.
PARSE = """
import time
from airflow.sdk import DAG, BaseOperator

with DAG("parsed"):
    BaseOperator(task_id="first")
    began = time.perf_counter()
    from {module} import {names}
    {operator}(task_id="it", {arguments})
print(time.perf_counter() - began)
"""


def test_parse(table, scaled):
    for operator in ARGUMENTS:
        milliseconds(operator)  # compiles the bytecode
    times = {operator: [] for operator in ARGUMENTS}
    for _ in range(scaled(5)):
        for operator, samples in times.items():
            samples.append(milliseconds(operator))

    ours = times.pop(OURS)
    share = median(ours) / median(times["KubernetesPodOperator"])
    table.add(
        "Added to a DAG parse",
        f"{spread(ours, 'ms', 0)}: {share:.1%}",
        beside(times, "ms", 0),
        "5% of KubernetesPodOperator's",
        share <= 0.05,
    )


def milliseconds(operator):
    names = f"{operator}, targets" if operator == OURS else operator
    source = PARSE.format(module=MODULES[operator], names=names, operator=operator, arguments=ARGUMENTS[operator])
    return 1000 * float(run_command(sys.executable, "-c", source).stdout.split()[-1])
