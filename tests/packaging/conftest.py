import shutil
import sys
from types import SimpleNamespace

import pytest

from tests.support.commands import run_command
from tests.support.workspace import CHECKOUT

# What a working folder gathers.
JUNK = (".env", "notes.txt", "logs/run.log", "airflow_zernel/__pycache__/x.pyc", "example_dags/.demo/airflow.db")


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    """A copy of the checkout as it is now, in a repository of its own."""
    if not (CHECKOUT / ".git").exists():
        pytest.skip("needs a git checkout")
    copy = tmp_path_factory.mktemp("project")
    listed = run_command("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT).stdout
    for name in listed.split("\0"):
        if (CHECKOUT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, copy / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Copy the checkout"]):
        run_command(*git, *words, cwd=copy)
    return copy


@pytest.fixture(scope="session")
def built(project, tmp_path_factory):
    """The sdist of an untidy folder, and the wheel of that sdist. It needs no package index."""
    work = tmp_path_factory.mktemp("built")
    untidy = shutil.copytree(project, work / "untidy")
    for name in JUNK:
        (untidy / name).parent.mkdir(exist_ok=True)
        (untidy / name).touch()
    build = [sys.executable, "-m", "hatchling", "build", "--directory", work, "--target"]
    run_command(*build, "sdist", cwd=untidy)
    (sdist,) = work.glob("*.tar.gz")
    run_command("tar", "xf", sdist, cwd=work)
    run_command(*build, "wheel", cwd=work / sdist.name.removesuffix(".tar.gz"))
    (wheel,) = work.glob("*.whl")
    return SimpleNamespace(sdist=sdist, wheel=wheel)
