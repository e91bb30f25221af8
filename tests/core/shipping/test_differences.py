"""The code on the nodes is the user's, or the log names each difference."""

import os

import pytest

from airflow_zernel.core.shipping.selection import select
from tests.support.commands import run_command

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 900\n"


def commit(folder):
    for words in (["init", "-q"], ["add", "-f", "."], ["commit", "-qm", "all"]):
        run_command("git", "-c", "user.name=test", "-c", "user.email=test@localhost", *words, cwd=folder)


@pytest.mark.parametrize("is_git", [True, False], ids=["git", "a checkout"])
def test_a_committed_file_is_shipped_whatever_gitignore_says(runner, site, is_git):
    files = {".gitignore": "data/\n*.json\n", ".zernelignore": "big.json\n", "ranker/data/loader.py": ""}
    for name, text in {**files, "ranker/data/big.json": "", "a.json": "", "vocab.txt": POINTER}.items():
        runner.write(f"repo/{name}", text)
    commit(runner.folder / "repo")
    runner.write("repo/ranker/data/rows.csv", "")
    code = {"git": str(runner.folder / "repo")} if is_git else "repo"
    task = runner.run(command="echo * ranker/data/*", code=code, **site.arguments())
    assert "[rank 0] a.json ranker vocab.txt ranker/data/loader.py\n" in task.log
    assert "not shipped, because of .zernelignore: ranker/data/big.json." in task.log
    assert ("because of .gitignore: ranker/data/rows.csv." in task.log) != is_git
    assert "Git LFS pointers in place of these files: vocab.txt." in task.log


def test_each_difference_is_named(runner):
    for name in ("train.py", ".env", "venv/pyvenv.cfg", "ranker/data/loader.py", "__pycache__/a.pyc", "../common/a.py"):
        runner.write(f"code/{name}", "")
    runner.write("code/.gitignore", "data/")
    folder = runner.folder / "code"
    (folder / "broken").symlink_to("nowhere")
    (folder / "itself").symlink_to("itself")
    (folder / "common").symlink_to("../common")
    os.mkfifo(folder / "pipe")
    named = {line.rpartition(": ")[2] for line in select(folder).differences()}
    assert named == {".env.", "venv/.", "ranker/data/.", "broken, itself.", "pipe.", "common."}


def test_folders_that_link_to_each_other_arrive_as_they_are(runner, site):
    for one in range(9):
        runner.write(f"code/p{one}/m.py", f"import os; print('in', {one}, os.listdir('logs'))")
        for other in set(range(9)) - {one}:
            (runner.folder / f"code/p{one}/p{other}").symlink_to(f"../p{other}")
    (runner.folder / "code/p0/top").symlink_to("..")
    (runner.folder / "code/logs").mkdir()
    assert len(select(runner.folder / "code").files) == 9
    task = runner.run(script="p1/p0/top/p8/p3/m.py", code="code", launcher="direct", **site.arguments())
    assert "[rank 0] in 3 []" in task.log
