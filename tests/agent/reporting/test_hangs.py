"""A destination that hangs, or a pattern that backtracks, stops neither the training nor its stop."""

import os
import re
import threading

import pytest

from airflow_zernel.agent import protocol
from airflow_zernel.agent.reporting.writer import MAX_QUEUED_BYTES
from tests.support.waiting import wait_until

FLOOD_LINES = 2 * MAX_QUEUED_BYTES // 4000
FLOOD = f"for n in range({FLOOD_LINES}): print(n, 'x' * 4000)\n"
BACKTRACKS = r"(?:\w+ ?)+loss=(\S+)"
HARD_LINE = "Loading checkpoint shards from the pretrained model directory, please wait"


@pytest.fixture
def pipe():
    reading, writing = os.pipe()
    with open(reading, "rb") as reader, open(writing, "wb") as writer:
        yield reader, writer


@pytest.fixture
def hung_log(tmp_path):
    (tmp_path / "logs/job").mkdir(parents=True)
    os.mkfifo(tmp_path / "logs/job/1-node-0.log")
    return tmp_path / "logs/job/1-node-0.log"


def test_a_job_whose_output_nobody_reads_trains_on_and_can_be_stopped(agents, pipe):
    agent = agents.start(FLOOD + "train_until_stopped()", stdout=pipe[1]).wait_for("training")
    agent.mark("stop")
    assert agent.outcome() == ("stopped", "requested")
    assert agent.has("saved")
    assert agent.status["lines"] > FLOOD_LINES


def test_lines_that_a_hung_pipe_refused_are_counted(agents, pipe):
    agent = agents.start(FLOOD + "mark('flooded')", stdout=pipe[1]).wait_for("flooded")
    pipe[1].close()
    events = list(map(protocol.decode, pipe[0]))
    assert agent.outcome() == ("succeeded", None)
    numbered = [(event.first + at, line) for event in events for at, line in enumerate(event.lines)]
    assert 0 < len(numbered) < FLOOD_LINES
    assert all(line.startswith(f"{number} ") for number, line in numbered)
    assert (events[-1].first, events[-1].status["state"]) == (FLOOD_LINES, "succeeded")


def test_a_log_dir_that_hangs_for_a_while_gets_a_counted_gap(agents, hung_log):
    agent = agents.start(FLOOD + "mark('flooded'); wait_for('go')", log_dir=str(hung_log.parents[1]))
    agent.wait_for("flooded")
    written = []
    reader = threading.Thread(target=lambda: written.append(hung_log.read_text()), daemon=True)
    reader.start()
    agent.mark("go")
    assert agent.outcome() == ("succeeded", None)
    reader.join()
    assert agent.output.count("WARNING: log_dir does not respond") == 1
    assert sum(len(event.lines) for event in agent.events) == FLOOD_LINES + 1
    gaps = [int(count) for count in re.findall(r"(\d+) lines are missing here", written[0])]
    assert gaps
    assert written[0].count("\n") - len(gaps) + sum(gaps) == FLOOD_LINES + 1


def test_a_flood_reaches_a_log_dir_that_works_whole(agents, tmp_path):
    assert agents.start(FLOOD, log_dir=str(tmp_path)).outcome() == ("succeeded", None)
    assert re.findall(r"\] (\d+) ", (tmp_path / "job/1-node-0.log").read_text()) == [*map(str, range(FLOOD_LINES))]


def test_a_log_dir_that_cannot_be_made_fails_the_job_before_it_trains(agents, tmp_path):
    agent = agents.start("mark('training')", log_dir=str(tmp_path / "agent.pyz"))
    assert agent.outcome() == ("failed", "agent_failed")
    assert not agent.has("training")


@pytest.mark.long
@pytest.mark.parametrize("how", ["run_timeout", "marked failed"])
def test_a_task_whose_log_dir_hangs_can_be_stopped(runner, site, tmp_path, how):
    source = "import time; print('training'); print('x' * 70_000); time.sleep(3600)"
    arguments = {"args": [site.gate], "launcher": "direct", "stop_grace": 1, "log_dir": str(tmp_path / "logs")}
    # The file is named after the job, so a first try finds that name.
    first = runner.run("print('first')", **arguments, **site.arguments())
    os.mkfifo(tmp_path / "logs" / first.value["job"] / "2-node-0.log")
    task = first.clear(script=runner.write("hang.py", source), run_timeout=4 if how == "run_timeout" else None)
    if how == "run_timeout":
        assert task.diagnosis["cause"] == "timeout"
    else:
        assert task.wait_for_log("] training").mark("failed").error
    assert "log_dir does not respond" in task.log
    assert not site.live()


def test_a_metric_pattern_that_backtracks_is_switched_off_and_the_task_can_be_stopped(runner, site):
    source = f"import time; print({HARD_LINE!r}); time.sleep(1); print('later'); time.sleep(3600)"
    arguments = {"args": [site.gate], "launcher": "direct", "stop_grace": 1, **site.arguments()}
    task = runner.start(source, metric_patterns={"loss": BACKTRACKS}, **arguments)
    task.wait_for_log("] later").wait_for_log("metric_patterns['loss'] is switched off").mark("failed").wait()
    assert "has ended: cancelled" in task.log
    assert not site.live()


@pytest.mark.long
def test_run_timeout_holds_while_many_patterns_backtrack(agents):
    patterns = {f"m{n}": BACKTRACKS for n in range(1000)}
    agent = agents.start(
        f"print({HARD_LINE!r}); ignore_the_stop()", metric_patterns=patterns, run_timeout=3, stop_grace=1
    )
    assert agent.outcome() == ("failed", "timeout")


@pytest.mark.long
def test_other_patterns_outlive_a_slow_one_whose_last_value_is_dropped(agents):
    source = f"print('a loss=1'); wait_for('go'); print({HARD_LINE!r}); print('acc 0.5'); wait_for('end')"
    agent = agents.start(source, metric_patterns={"loss": BACKTRACKS, "accuracy": r"acc (\S+)"})
    wait_until(lambda: agent.status.get("metrics") == {"loss": 1}, "the first value")
    agent.mark("go")
    wait_until(lambda: "accuracy" in agent.status["metrics"], "the value after the slow line")
    agent.mark("end")
    assert agent.outcome() == ("succeeded", None)
    assert agent.status["metrics"] == {"accuracy": 0.5}


@pytest.mark.long
def test_a_signature_that_backtracks_does_not_hide_a_rank_s_failure(agents):
    agent = agents.start(f"sys.exit({HARD_LINE!r})", echoes=[BACKTRACKS])
    assert agent.outcome() == ("failed", "rank_failed")
    lines = [line for event in agent.events for line in event.lines]
    assert any(f"the signature pattern {BACKTRACKS!r} is too slow" in line for line in lines)
