"""Whatever text a user gives arrives as given, through every shell and command line on the way to a rank."""

import csv
import io
import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st

from airflow_zernel import targets
from airflow_zernel.agent.serve.containers import Container
from airflow_zernel.backends.hosts import local_backend
from tests.support.accounts import add_program
from tests.support.driving import new_record

SPECIAL = [*" \t\n\r'\"\\$`!*?[]{}()<>|&;#~%=,:-", "$HOME", "$(id)", "é☃"]
texts = st.lists(st.sampled_from([*SPECIAL, *"ab1./\x01\x1b\x7f\x85\u2028\ufeff🙂"]), max_size=12).map("".join)
names = texts.map(lambda text: f"a{text.replace('/', '')}z")

seeded = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))


@settings(seeded, max_examples=3, phases=[Phase.explicit, Phase.generate])  # each example is a job
@given(names, st.lists(texts, min_size=30, max_size=30))
@example(f"a{''.join(SPECIAL)}z", SPECIAL)
def test_a_rank_gets_its_arguments_and_environment_in_any_state_folder(drive, tmp_path, folder, words):
    home, folder = Path(tempfile.mkdtemp(dir=tmp_path)), re.sub("[:\n]", "", folder)  # these are refused
    env = {f"WORD_{number}": word for number, word in enumerate(words)}
    script = f"""
        import json, os, sys
        json.dump([sys.argv[1:], dict(os.environ)], open({str(home / "seen")!r}, "w"))
    """
    drive(local_backend(targets.local(state_dir=home / folder))).run(new_record(script, args=words, env=env, setup=":"))

    arguments, environment = json.loads((home / "seen").read_text())
    assert arguments == words
    assert env.items() <= environment.items()
    assert set(os.listdir(home)) == {folder, "seen"}


@settings(seeded, max_examples=40)
@given(st.sampled_from(["docker", "podman", "apptainer"]), st.lists(texts, max_size=4), names)
@example("podman", [], 'two\nlines, "quoted"')
def test_an_engine_gets_its_arguments_and_mounts(tmp_path, engine, words, folder):
    """The engine is a stand-in, which prints its arguments."""
    add_program(tmp_path, engine, r"""printf '%s\0' "$@" """)
    command = Container(engine, "registry://image", words, "name").command(
        ["python", *words], Path("/", folder), [], []
    )
    printed = subprocess.check_output(command, env={"PATH": f"{tmp_path}:{os.defpath}"})

    arguments = printed.decode().split("\0")[:-1]
    tail = [*words, "registry://image", *(["python"] if engine == "apptainer" else []), *words]
    assert arguments[-len(tail) :] == tail
    mount = next(argument for argument in arguments if argument.startswith("--mount=")).removeprefix("--mount=")
    assert list(csv.reader(io.StringIO(mount, newline=""))) == [
        ["type=bind", f"source=/{folder}", f"destination=/{folder}"]
    ]
