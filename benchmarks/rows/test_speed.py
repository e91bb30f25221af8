"""The speed of training that prints 1,000 lines a second, under the agent and under bare torchrun."""

from statistics import median

from benchmarks.kit.dags import folder_with, on_hosts
from benchmarks.kit.table import beside, spread
from benchmarks.kit.usage import peak_memory, with_argument
from tests.support import bed
from tests.support.waiting import wait_until


def test_speed(runner, hosts, table, scaled):
    folder, seconds = folder_with(hosts, "noisy.py"), scaled(5, least=2)
    script = f"{folder.there}/noisy.py"
    bare, ours, agents, shims = [], [], [], []

    def speed(name):
        return float((folder.here / f"{name}.speed").read_text())

    for _ in range(scaled(5)):
        torchrun = bed.TRAIN_PYTHON.with_name("torchrun")
        hosts.run(hosts.names[0], f"{torchrun} --master_port=29777 {script} bare {seconds} >bare.log")
        bare.append(speed("bare"))

        task = runner.start(script=script, args=["ours", seconds], **on_hosts(hosts, 1))
        shim = wait_until(lambda: with_argument(f"{script} ours"), "the script to start")[0].parent()
        agent = next(each for each in shim.parents() if each.cmdline()[2:3] == ["run"])
        peaks = wait_for_peaks(task, agent, shim)
        assert task.value["state"] == "succeeded"
        assert task.log.count("] step ") >= 1000 * seconds, "lines were left out"
        ours.append(speed("ours"))
        agents.append(peaks[0] / 1e6)
        shims.append(peaks[1] / 1e6)

    share = median(ours) / median(bare)
    figure, peer = f"{spread(ours, 'steps/s', 0)}: {share:.1%}", beside({"torchrun": bare}, "steps/s", 0)
    table.add("Training speed at 1,000 lines a second", figure, peer, "98% of bare", share >= 0.98)
    table.add("The agent's peak memory", spread(agents, "MB", 1), "", "under 25 MB", max(agents) < 25)
    table.add("Peak memory of the shim beside each rank", spread(shims, "MB", 1))


def wait_for_peaks(task, *processes):
    """As they were at the last look before the processes ended."""
    peaks = []

    def have_ended():
        try:
            peaks[:] = [peak_memory(each) for each in processes]
        except (OSError, IndexError):
            return True
        return task.done

    wait_until(have_ended, "the job to end", 120, 0.25)
    return peaks
