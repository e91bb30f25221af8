import os
import subprocess

from airflow_zernel.agent.stacks import remove_stale_files


def test_the_stack_files_of_dead_processes_are_removed(tmp_path):
    with subprocess.Popen(["true"]) as dead:
        pass
    for pid in (dead.pid, os.getpid()):
        (tmp_path / f"{pid}.0").touch()
    remove_stale_files(str(tmp_path))
    assert [file.name for file in tmp_path.iterdir()] == [f"{os.getpid()}.0"]
