"""The speed of training that prints 1,000 lines a second, under the agent and under bare torchrun."""

from concurrent.futures import ThreadPoolExecutor
from statistics import mean, stdev

from benchmarks.kit.dags import folder_with, on_hosts
from benchmarks.kit.table import UNDECIDED, beside, spread
from benchmarks.kit.usage import peak_memory, with_argument
from tests.support import bed
from tests.support.waiting import wait_until


def test_speed(runner, hosts, table, scaled):
    folder, seconds = folder_with(hosts, "noisy.py"), scaled(8, least=2)
    script, torchrun = f"{folder.there}/noisy.py", bed.TRAIN_PYTHON.with_name("torchrun")

    def race(name, side):
        """Our speed, the bare one, and the memory of the agent, the shim and the recorder."""
        with ThreadPoolExecutor() as pool:
            command = f"{torchrun} --master_port=29777 {script} {name} {1 - side} {seconds} >bare.log"
            by_hand = pool.submit(hosts.run, hosts.names[0], command)
            task = runner.start(script=script, args=[name, side, seconds], **on_hosts(hosts, 1))
            supervisor, shim, recorder = processes_of(f"{script} {name} {side}")
            watchdog = supervisor.parent().memory_full_info().uss  # the rest of it is shared with the supervisor
            peaks = wait_for_peaks(task, supervisor, shim, recorder)
            peaks[0] += watchdog
            assert task.value["state"] == "succeeded"
            by_hand.result()
        assert task.log.count("] step ") >= 1000 * seconds, "lines were left out"
        speeds = (float((folder.here / f"{name}.speed-{each}").read_text()) for each in (side, 1 - side))
        return *speeds, *(peak / 1e6 for peak in peaks)

    ours, bare, agents, shims, recorders = zip(
        *(race(f"pair{n}", n % 2) for n in range(scaled(8, least=2))), strict=True
    )
    shares = [100 * one / other for one, other in zip(ours, bare, strict=True)]
    title, peer = "Training speed at 1,000 lines a second", beside({"torchrun": bare}, "steps/s", 0)
    table.add(title, spread(ours, "steps/s", 0), peer)
    share, margin = mean(shares), 2 * stdev(shares) / len(shares) ** 0.5
    figure = f"{spread(shares, '%', 1)}; the mean is {share:.1f} ± {margin:.1f}"
    table.add(
        f"{title}, pair by pair", figure, "", "98% of bare", share > 98 if abs(share - 98) > margin else UNDECIDED
    )
    table.add("The agent's peak memory", spread(agents, "MB", 1), "", "under 25 MB", max(agents) < 25)
    table.add("Peak memory of the shim beside each rank", spread(shims, "MB", 1))
    table.add("Peak memory of the recorder of a node's output, on a host", spread(recorders, "MB", 1))


def processes_of(command):
    shim = wait_until(lambda: with_argument(command), "the script to start")[0].parent()
    supervisor = next(each for each in shim.parents() if each.cmdline()[2:3] == ["run"])
    folder = supervisor.cmdline()[1].rpartition("/")[0]
    return supervisor, shim, with_argument(f"zernel-record-output {folder}")[0]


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
