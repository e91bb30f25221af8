"""A Python environment in which the provider can be replaced by another version of it, with no package index."""

import shutil
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.support.commands import run_command
from tests.support.workspace import CHECKOUT

PACKAGE = "airflow_zernel"


def export(commit, folder):
    """Write the files of a commit of this repository into a new folder, and return that."""
    folder.mkdir()
    if run_command("git", "cat-file", "-e", commit, cwd=CHECKOUT, check=False).returncode:
        pytest.skip(f"needs the commit {commit}: use a git checkout with its whole history")
    run_command("git", "archive", "--output", folder / "source.tar", commit, cwd=CHECKOUT)
    run_command("tar", "xf", "source.tar", cwd=folder)
    return folder


class Installation:
    """It has links to all the libraries of the tests' own environment, but not to the provider."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self._folder, self.programs = folder, folder / "bin"
        (self._libraries,) = folder.glob("lib/*/site-packages")
        for library in Path(sysconfig.get_path("purelib")).iterdir():
            if PACKAGE not in library.name:
                (self._libraries / library.name).symlink_to(library)
        airflow = self.programs / "airflow"
        airflow.write_text(f'#!/bin/sh\nexec "{self.programs}/python" -m airflow "$@"\n')
        airflow.chmod(0o755)

    def install(self, source, label):
        """Build the wheel of a source folder, and put it in the place of the provider that was there.

        `training.INSTALLED_AS` is then `label`. That module is both on Airflow's side and in the agent, so a DAG and a
        script can each say whose code runs them.
        """
        built = self._folder / f"wheel-{label}"
        run_command(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", built, cwd=source)
        (wheel,) = built.glob("*.whl")
        for earlier in self._libraries.glob(f"{PACKAGE}*"):
            shutil.rmtree(earlier)
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(self._libraries)
        with (self._libraries / PACKAGE / "training.py").open("a") as module:
            module.write(f"\nINSTALLED_AS = {label!r}\n")
