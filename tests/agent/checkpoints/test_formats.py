"""Which files are whole. The real libraries write them, and a fault is a cut at any byte."""

import json
import os
import pickle
import sys
import tracemalloc
import zipfile

import pytest

from airflow_zernel.agent.checkpoints import formats
from tests.agent.checkpoints.samples import (
    frameworks,
    frameworks_python,
    node_pythons,
    run_agent_code,
    safetensors,
    written_by,
)

WHOLE = ["whole.pt", "protocol-4.pt", "no-tensors.pt", "no-checksums.pt", "large-pickle.pt", "nested.pt", "arrays.npz"]
STATE = {"name": "a. b.", "weights": [0.5] * 9, "raw": b"." * 300}


@pytest.fixture
def samples(train_python):
    return written_by(train_python, "torch_samples.py")


@pytest.fixture
def other_samples():
    return written_by(frameworks_python(), "other_samples.py")


@pytest.fixture
def verdict(tmp_path):
    def of(name, content):
        (tmp_path / name).write_bytes(content)
        return formats.is_whole(tmp_path / name)

    return of


@pytest.fixture
def verdicts_of_cuts(tmp_path):
    def of(name, content):
        (file := tmp_path / name).write_bytes(content)
        found = set()
        for size in reversed(range(len(content))):
            os.truncate(file, size)
            found.add(formats.is_whole(file))
        return found

    return of


@pytest.mark.parametrize("version", ["this", "oldest", "newest"])
def test_what_pytorch_finished_is_whole_and_what_an_exception_interrupted_is_not(samples, version):
    python = sys.executable if version == "this" else node_pythons()[version]
    source = (
        "import json, pathlib, sys; from airflow_zernel.agent.checkpoints import formats;"
        "print(json.dumps([formats.is_whole(pathlib.Path(name)) for name in sys.argv[1:]]))"
    )
    expected = {"interrupted.pt": False, "old-format.pkl": None, "distributed/__0_0.distcp": None}
    expected.update(dict.fromkeys(WHOLE, True))
    found = run_agent_code(python, "-c", source, *(samples / name for name in expected))
    assert dict(zip(expected, found, strict=True)) == expected


@pytest.mark.parametrize("name", ["small.pt", "nested.pt", "arrays.npz"])
def test_an_archive_that_is_cut_at_any_byte_is_not_whole(samples, verdicts_of_cuts, name):
    assert verdicts_of_cuts(name, (samples / name).read_bytes()) == {False}


def test_the_old_format_of_pytorch_is_never_called_whole(samples, verdicts_of_cuts):
    assert True not in verdicts_of_cuts("old.pkl", (samples / "old-format.pkl").read_bytes())


def test_the_content_tells_an_archive_under_any_name(samples, verdict):
    assert verdict("backup", (samples / "whole.pt").read_bytes()) is True
    assert verdict("backup", (samples / "interrupted.pt").read_bytes()) is False


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("model.safetensors", safetensors()),
        ("model.json", json.dumps({"trees": [{"a": [1]}, {"b": "}"}]}).encode()),
        *[("model.pkl", pickle.dumps(STATE, protocol)) for protocol in (2, 4, 5)],
    ],
    ids=["safetensors", "json", "pickle-2", "pickle-4", "pickle-5"],
)
def test_other_formats_are_whole_only_at_their_last_byte(verdict, verdicts_of_cuts, name, content):
    assert verdict(name, content) is True
    assert True not in verdicts_of_cuts(name, content)
    assert verdict(name, b"") is verdict(name, content[:30]) is verdict(name, bytes(len(content))) is False


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("model.ubj", b"{L\0\0"),
        ("tokens.bin", bytes(600)),
        ("empty", b""),
        ("step.json", b"12"),
        ("lines.json", b'{"step": 1}\n{"step": 2}\n'),
        ("two.pkl", pickle.dumps(1) + pickle.dumps(2)),
        ("text.pkl", pickle.dumps(STATE, 0)),
        ("raw-bytes-inside.pkl", pickle.dumps(STATE, 2)[:-1] + b"\xff\xfe."),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_does_not_show_its_end_has_no_verdict(verdict, name, content):
    assert verdict(name, content) is None


def test_a_file_beyond_the_limits_is_not_read_and_never_called_whole(verdict, monkeypatch):
    monkeypatch.setattr(formats, "MAX_JSON_BYTES", 4)
    monkeypatch.setattr(formats, "MAX_PICKLE_OPERATIONS", 4)
    assert verdict("a.json", b'{"a": [1]}') is verdict("a.pkl", pickle.dumps(STATE)) is None
    assert verdict("a.json", b'{"a": [1') is False


def test_what_is_no_file_is_not_whole_and_is_not_opened(tmp_path):
    os.mkfifo(tmp_path / "pipe.pt")
    assert formats.is_whole(tmp_path / "pipe.pt") is formats.is_whole(tmp_path / "missing.pt") is False
    assert not formats.is_torch_file(tmp_path / "pipe.pt")


def test_an_archive_that_keras_closed_before_its_weights_is_not_whole(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.keras", "w") as archive:
        archive.writestr("config.json", "{}")
    assert formats.is_whole(tmp_path / "model.keras") is False


def test_the_contents_are_the_keys_and_whether_there_are_tensors(samples):
    assert formats.torch_contents(samples / "no-tensors.pt") == ({"step"}, False)
    words, has_tensors = formats.torch_contents(samples / "protocol-4.pt")
    assert has_tensors
    assert words >= {"model", "tied", "step"}


def test_the_contents_take_bounded_memory(samples, monkeypatch):
    monkeypatch.setattr(formats, "MAX_WORDS", 2)
    assert len(formats.torch_contents(samples / "whole.pt").words) <= 4
    monkeypatch.undo()
    tracemalloc.start()
    try:
        assert "param_groups" in formats.torch_contents(samples / "large-pickle.pt").words
        assert tracemalloc.get_traced_memory()[1] < (samples / "large-pickle.pt").stat().st_size / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=frameworks)
        for name in ("model.keras", "model.weights.h5", "earliest.h5", "latest.h5", "model.safetensors", "booster.json")
    ],
)
def test_the_files_of_other_libraries_are_whole_only_at_their_last_byte(other_samples, verdicts_of_cuts, name):
    assert formats.is_whole(other_samples / name) is True
    assert verdicts_of_cuts(name, (other_samples / name).read_bytes()) == {False}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        pytest.param(*case, marks=frameworks)
        for case in [("open-earliest.h5", False), ("open-latest.h5", False), ("booster.ubj", None)]
    ],
)
def test_an_hdf5_file_that_was_never_closed_is_not_whole_and_ubjson_does_not_tell(other_samples, name, expected):
    assert formats.is_whole(other_samples / name) is expected
