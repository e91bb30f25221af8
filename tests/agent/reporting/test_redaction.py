"""Secrets are hidden as the real programs quote them, and nothing else changes."""

import json
import os
import shlex
import subprocess

import pytest

from airflow_zernel.agent.reporting.redaction import Redactor
from tests.agent.reporting.test_output import split

SECRETS = [
    f"Xk9mQ{special}2vLp7"
    for special in ("'", "''", '"', "$", "`", "\\", " ", "'\"$\\", "&(*)!#~,", "\t", "\n", "\r\n", "é", "\x01'")
] + ["'Xk9mQ2vLp7'", "~Xk9mQ 2vLp7\\", "Xk9mQ2vLp7$\n"]
SHELL_LINES = [
    ("bash", "export -p | grep -A1 ' PW='"),
    ("bash", "set | grep ^PW="),
    ("bash", 'set -x; : "$PW" --key="$PW"'),
    ("bash", 'printf "%q %s" "$PW" "${PW@Q}"'),
    ("dash", "set | grep -A1 ^PW="),
    ("dash", "export -p | grep -A1 ' PW='"),
]
IN_PYTHON = [
    str,
    repr,
    ascii,
    json.dumps,
    shlex.quote,
    lambda secret: repr(secret.encode()),
    lambda secret: repr(f'"{secret}"'),
    lambda secret: repr(json.dumps({"password": secret})),
    lambda secret: json.dumps(json.dumps([secret], ensure_ascii=False)),
    lambda secret: repr(["sh", "-c", shlex.join(["psql", secret])]),
    lambda secret: shlex.join(["curl", json.dumps({"password": secret})]),
]


def assert_hidden(output, secret):
    """Both in one read and byte by byte."""
    assert b"2vLp7" in output
    for reads in ([output], [bytes([byte]) for byte in output]):
        shown = "\n".join(split(*reads, secrets=[secret]))
        assert "Xk9mQ" not in shown, output
        assert "2vLp7" not in shown, output


@pytest.mark.parametrize("secret", SECRETS)
def test_a_shell_cannot_show_it(secret):
    for shell, line in SHELL_LINES:
        for locale in ("C", "C.UTF-8"):
            env = {"PATH": os.defpath, "PW": secret, "LC_ALL": locale}
            done = subprocess.run([shell, "-c", line], env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
            assert_hidden(done.stdout, secret)


@pytest.mark.parametrize("secret", SECRETS)
def test_python_cannot_show_it(secret):
    for spell in IN_PYTHON:
        assert_hidden(spell(secret).encode(), secret)


def test_a_very_short_line_of_a_secret_is_hidden_only_as_a_line():
    assert split(b"{\n", b"ab\n", b"about\n}\n", secrets=["{\nab\nlong enough\n}"]) == ["{", "***", "about", "}"]


def test_a_long_number_is_a_secret_also_as_a_number():
    assert Redactor(["123456789", "443"]).data([123456789, 443]) == ["***", 443]


def test_hiding_changes_no_metric(runner, site):
    runner.variables |= {"port": "443", "login": "train", "word": "validation"}
    source = """
        from airflow_zernel import training
        print("step 14430 loss 0.4431 validation 443")
        print({"eval_loss": 0.443, "epoch": 1.0})
        training.report(train_accuracy=0.9443, note="as train")
    """
    patterns = {"loss": r" loss ([\d.]+)", "validation": r"validation (\d+)"}
    secrets = {name.upper(): f"var:{name}" for name in ("port", "login", "word")}
    task = runner.run(source, secrets=secrets, metric_patterns=patterns, launcher="direct", **site.arguments())
    numbers = {"loss": 0.4431, "validation": 443, "eval_loss": 0.443, "epoch": 1.0, "train_accuracy": 0.9443}
    assert task.value["metrics"] == {**numbers, "note": "as ***"}
    assert "loss 0.***1 *** ***" in task.log


@pytest.mark.parametrize(
    ("value", "count", "message"),
    [
        ("k" * 200_000, 1, "secrets['BLOB0']: its value is over the 128 KiB"),
        ("é" * 70_000, 1, "secrets['BLOB0']: its value is over the 128 KiB"),
        ("with\0a NUL", 1, "secrets['BLOB0']: its value has a NUL"),
        ("k" * 120_000, 20, "together they are over 2,000,000 bytes"),
    ],
    ids=["200 KB", "140 KB in 70,000 characters", "NUL", "together"],
)
def test_a_secret_that_no_process_can_be_given_is_refused_by_name(runner, site, value, count, message):
    runner.variables["v"] = value
    task = runner.run(command="true", secrets={f"BLOB{n}": "var:v" for n in range(count)}, **site.arguments())
    assert task.diagnosis["cause"] == "bad_spec"
    assert message in task.diagnosis["message"]
    assert not site.state_dir.exists()
