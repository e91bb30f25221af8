"""What is shown beside a failed test."""

from tests.support.daemons import Daemon


def sections(runs, runner, cluster, namespace):
    """Yield (title, text) for the parts that the test used; all but `runs` may be None."""
    for run in runs:
        for task in run.tasks():
            yield f"log of {task} ({task.state})", _tail(task.log(), 80)
    for attempt in runner.tries if runner else []:
        yield f"log of try {attempt.try_number} of run {attempt.run_id}", _tail(attempt.log, 80)
    if namespace:
        yield f"namespace {namespace}", cluster.kubectl("get", "pods,events", "-n", namespace, check=False).stdout
        for pod in cluster.list("Pod", namespace):
            name = pod["metadata"]["name"]
            yield f"log of pod {name}", cluster.kubectl("logs", name, "-n", namespace, "--tail=30", check=False).stdout
    for daemon in Daemon.all() if runs or namespace else []:
        if not daemon.running:
            yield f"{daemon.name} has ended", daemon.log_tail()
        elif errors := [line for line in daemon.log_tail(300).splitlines() if "[error" in line or "Error:" in line]:
            yield f"latest errors in {daemon.log_file}", _tail("\n".join(errors), 5)


def _tail(text, lines):
    return "\n".join(line[:1000] for line in text.splitlines()[-lines:])
