"""All of this package in one job, on the agent's oldest Python."""

from tests.support.waiting import wait_until


def test_setup_background_training_and_its_model(agents):
    launch = "printf 'PYTHONPATH=. python train.py &' > run.sh; start() { bash run.sh; }"
    source = "wait_for('go'); pathlib.Path('model.pt').touch(); training.result(umask=os.umask(0))"
    agent = agents.start(source, command=["sh", "-c", "start"], setup=f"true && umask 7\n{launch}")
    wait_until(lambda: "runs on in the background" in agent.output, lambda: agent.output, 100)
    agent.mark("go")
    assert agent.outcome() == ("succeeded", None)
    assert agent.status["result"] == {"umask": 7}
    assert "model.pt looks like a model" in agent.output
