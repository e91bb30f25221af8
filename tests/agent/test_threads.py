"""An error in one of the agent's threads reaches the job's output, and fails the job only if it needs that thread."""

import json


def test_an_error_in_a_thread_that_the_job_needs_fails_the_node(agents):
    agent = agents.start("mark('training')", procs_per_node=2, env={"RANK": "first"})
    assert agent.outcome() == ("failed", "agent_failed")
    assert agent.status["ending"]["message"].startswith("The agent failed while following a rank: ValueError")
    assert "Traceback" in agent.output


def test_an_error_in_reading_a_report_is_a_warning(agents):
    agent = agents.start("training._send(type='report'); training.report(loss=0.5)")
    assert agent.outcome() == ("succeeded", None)
    assert "the agent failed while reading a report of the script" in agent.output
    assert agent.status["metrics"] == {"loss": 0.5}


def test_an_error_in_reading_metrics_is_a_warning_and_the_output_goes_on(agents):
    source = "print('loss'); time.sleep(0.5); print('later')"
    agent = agents.start(source, metric_patterns={"loss": "loss"})  # it has no group
    assert agent.outcome() == ("succeeded", None)
    assert "the agent failed while looking for metrics in the output" in agent.output
    assert "later" in agent.output


def test_an_error_in_following_checkpoints_is_a_warning(agents, tmp_path):
    source = f"""
        (pathlib.Path(sys.argv[1]) / ".zernel").mkdir()
        (pathlib.Path(sys.argv[1]) / ".zernel/declared-0.json").write_text({json.dumps([{}])!r})
        """
    agent = agents.start(source, checkpoint_dir=str(tmp_path / "ckpt"), args=["{checkpoint_dir}"])
    assert agent.outcome() == ("succeeded", None)
    assert "the agent failed while following checkpoints" in agent.output
