"""The cases. Each gets a `Machine` whose card is free. `train.py` has what their ranks do."""

import contextlib
import subprocess
import sys
from pathlib import Path

from airflow_zernel.core.shipping.zipapp import PACKAGE
from tests.gpu.machine import SCRIPT
from tests.support.waiting import wait_until

HELD_MEBIBYTES = 512  # by each of two processes


def a_leased_card_goes_to_one_job(machine):
    job = machine.start("hold")
    other_worker = machine.connect()
    wish = {"job": "other", "allowed": [machine.card], "count": 1}
    assert not other_worker.ask(
        "gpus.reserve", **wish
    )  # the job has not touched the card yet, so only its lease counts

    held = job.wait_until_holding()

    if machine.is_gpu_for("the real nvidia-smi, and the UUID that PyTorch reports"):
        assert held["cards"] == [machine.uuid]
    assert machine.card_is("leased")
    assert not machine.start("hold").was_started
    job.stop()
    machine.wait_until_free()
    assert other_worker.ask("gpus.reserve", **wish)


def a_card_that_someone_else_uses_is_not_leased(machine):
    with _foreign_process(machine):
        wait_until(lambda: machine.card_is("busy"), "the card to be busy", min(machine.time_left(), 20))
        assert not machine.channel.ask("gpus.reserve", job="other", allowed=[machine.card], count=1)
    machine.wait_until_free()


def a_model_trains_under_torchrun(machine):
    status = machine.start("train", launcher="torchrun", procs_per_node=2).wait_until_ended("succeeded")

    assert status["result"]["backend"] == ("nccl" if machine.is_gpu_for("NCCL") else "gloo")
    assert status["step"] == 20
    assert status["metrics"]["loss"] < status["result"]["first_loss"] / 2


def a_busy_card_is_measured(machine):
    if machine.is_gpu_for("the real nvidia-smi's use, memory and temperature"):
        job = machine.start("compute", str(HELD_MEBIBYTES))
    else:
        machine.stand_in.set(0, {"utilization.gpu": "99 %", "memory.used": f"{HELD_MEBIBYTES} MiB"})
        job = machine.start("hold")

    def busy_cards():
        return [card for card in job.status.get("telemetry", {}).get("gpus", []) if (card["use"] or 0) > 50]

    [card] = job.wait_for(busy_cards, "a reading of the busy card")

    assert card["index"] == machine.card
    assert HELD_MEBIBYTES <= card["memory"] < card["memory_total"]
    assert 0 < card["temperature"] < 110
    job.stop()
    machine.wait_until_free()


def the_probe_of_doctor_reads_the_log_of_nccl(machine):
    job = machine.start(machine.collectives, script=PACKAGE / "cli/doctor_probe.py")
    job.wait_until_ended("succeeded")

    host, *logs = job.said("airflow-zernel-doctor: ")
    assert "memlock" in host
    if machine.is_gpu_for("NCCL's log"):
        assert any(line.startswith("Using network ") for line in logs[0]["nccl"])


def running_out_of_memory_gets_its_cause(machine):
    job = machine.start("exhaust_memory")
    job.wait_until_ended("failed")

    if machine.is_gpu_for("CUDA's out-of-memory error"):
        machine.expect_cause(job, "gpu_out_of_memory", "CUDA out of memory")
    else:
        machine.expect_cause(job, "host_out_of_memory", "DefaultCPUAllocator")


def a_bad_index_in_a_kernel_blames_the_script(machine):
    job = machine.start("use_bad_index")
    job.wait_until_ended("failed")

    error = "device-side assert triggered" if machine.is_gpu_for("a device-side assert") else "IndexError"
    machine.expect_cause(job, "user_error", error)


def a_rank_that_fails_is_blamed_and_not_its_peer(machine):
    job = machine.start("fail_in_rank_1", launcher="torchrun", procs_per_node=2)
    job.wait_until_ended("failed")

    machine.is_gpu_for("NCCL's error in the peer")
    machine.expect_cause(job, "user_error", "KeyError: 'label'", rank=1)


def a_timeout_names_the_rank_that_did_not_arrive(machine):
    job = machine.start("keep_rank_0_waiting", launcher="torchrun", procs_per_node=2)
    job.wait_until_ended("failed")

    if machine.is_gpu_for("NCCL's watchdog, and the dumps of its flight recorder"):
        entered = job.status["collectives"]
        assert entered["0"]["0"] == entered["1"]["0"] + 1
    machine.expect_cause(job, "network", "in load_batch", rank=1)


def a_hang_shows_its_stack(machine):
    job = machine.start("hang", stall_timeout=4)
    job.wait_for(lambda: job.has_ended, "the job's end")

    assert job.status["ending"]["reason"] == "stalled"
    if machine.is_gpu_for("a wait inside CUDA"):
        assert "in synchronize" in job.status["stacks"]["0"]
    machine.expect_cause(job, "stalled", "in wait_in_vain", rank=None)
    machine.wait_until_free()


def a_stop_frees_the_memory(machine):
    before = machine.used_mebibytes() if machine.is_gpu_for("the card's memory") else None
    job = machine.start("resist", str(HELD_MEBIBYTES))
    pids = job.wait_until_holding()["pids"]
    assert [_is_running(pid) for pid in pids] == [True, True]
    assert before is None or machine.used_mebibytes() >= before + 2 * HELD_MEBIBYTES

    job.stop()

    assert not any(map(_is_running, pids))
    if before is not None:
        wait_until(lambda: machine.used_mebibytes() < before + HELD_MEBIBYTES / 2, "free memory", 10)
    machine.wait_until_free()


def a_stopped_job_resumes_from_its_checkpoint(machine):
    folder = machine.folder / "checkpoints"
    plan = {"job": "gpu-resume", "submission": "1", "continues": {"gpu-resume": 1}, "checkpoint_dir": str(folder)}
    first = machine.start("save_and_resume", **plan)
    undisturbed = first.wait_until_holding()["weights"]
    first.stop()
    machine.wait_until_free()

    status = machine.start("save_and_resume", **plan, generation=2, restart=1).wait_until_ended("succeeded")

    assert status["resumed_from"] == str(folder / "step_10.pt")
    device = "cuda" if machine.is_gpu_for("CUDA tensors, and CUDA's random state") else "cpu"
    assert status["result"] == {"first_step": 11, "loaded_on": device, "weights": undisturbed}


@contextlib.contextmanager
def _foreign_process(machine):
    if machine.is_gpu_for("a real process in nvidia-smi's list"):
        command = ["env", f"CUDA_VISIBLE_DEVICES={machine.uuid}", sys.executable, "-u", SCRIPT, "hold", "cuda"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                assert any(line.startswith("holding: ") for line in process.stdout)
                yield
            finally:
                process.kill()
    else:
        machine.stand_in.run_foreign_processes_on(0)
        try:
            yield
        finally:
            machine.stand_in.run_foreign_processes_on()


def _is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


CASES = [
    a_leased_card_goes_to_one_job,
    a_card_that_someone_else_uses_is_not_leased,
    a_model_trains_under_torchrun,
    a_busy_card_is_measured,
    the_probe_of_doctor_reads_the_log_of_nccl,
    running_out_of_memory_gets_its_cause,
    a_stop_frees_the_memory,
    a_stopped_job_resumes_from_its_checkpoint,
    a_rank_that_fails_is_blamed_and_not_its_peer,
    a_timeout_names_the_rank_that_did_not_arrive,
    # These disturb the card most, so they come last.
    a_bad_index_in_a_kernel_blames_the_script,
    a_hang_shows_its_stack,
]
