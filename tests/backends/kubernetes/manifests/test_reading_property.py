"""Whatever it is given, the reader gives a job that can be stored and submitted, or an error of its own."""

import copy
import json
from contextlib import suppress
from pathlib import Path

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from airflow_zernel.core import documents
from airflow_zernel.core.arguments import ManifestArguments
from airflow_zernel.core.errors import BadSpec
from airflow_zernel.core.record import Record
from airflow_zernel.operators.worker.manifest import RenderedManifest
from tests.backends.kubernetes.manifests.test_reading import JOB, SECRET, VALUES, job_of, of_kind

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100, suppress_health_check=HealthCheck)

texts = st.text(max_size=8) | st.sampled_from([*VALUES, "mine", "a\nb\n", " a", "a: b", "#", "---", "\x85", "\ufeff"])
fractions = st.floats(allow_nan=False, allow_infinity=False).filter(lambda number: not number.is_integer())
values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | fractions | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)
SYNTAX = [*"\n\r\t :-#&*!|>'\"[]{},?%@\\\0\ud800", "---\n", "<<: ", "&a ", "*a", "!!int ", "\\ud83d", "9" * 5000]


def read_or_refuse(manifest):
    rendered = RenderedManifest(manifest, Path("/nonexistent"))
    shown = rendered.shown
    with suppress(BadSpec):
        reading = rendered.read(None, None, None)
        job = job_of(ManifestArguments(run_timeout=60).to_spec(reading.manifest, reading.pods))
        assert Record.model_validate_json(job.record.model_dump_json()).spec.manifest == reading.manifest
        assert job.owns(json.loads(json.dumps(job.body(0), allow_nan=False)))
    return shown


def places(value):
    """Each mapping or list, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@seeded
@given(st.dictionaries(texts, values, max_size=3))
def test_what_is_written_as_yaml_or_json_is_read_back_the_same(document):
    for text in (
        documents.dump([document]),
        json.dumps(document),
        json.dumps(document, indent="\t", ensure_ascii=False),
    ):
        assert json.dumps(documents.parse(text, "it")) == json.dumps([document])


@seeded
@given(st.sampled_from([SECRET + JOB, json.dumps(of_kind("TFJob"), indent=1)]), st.data())
def test_damaged_text_is_read_or_refused(text, data):
    for _ in range(data.draw(st.integers(1, 3))):
        at, cut = data.draw(st.integers(0, len(text))), data.draw(st.integers(0, 8))
        text = text[:at] + data.draw(st.sampled_from(SYNTAX) | texts) + text[at + cut :]
    read_or_refuse(text)


@seeded
@given(st.sampled_from(["Job", "TFJob", "JobSet", "TrainJob"]), values, st.data())
def test_a_field_of_any_type_is_read_or_refused(kind, value, data):
    job = of_kind(kind, ttl=0, env=[{"name": "A", "value": "mine"}], resources={"limits": {"nvidia.com/gpu": 1}})
    job["metadata"].update(uid="1", labels={"a": "b"}, annotations={"a": "b"}, namespace="ml")
    manifest = [job, *documents.parse(SECRET, "it")]
    every = list(places(manifest))
    holder, key = every[data.draw(st.integers(0, len(every) - 1))]
    holder[key] = copy.deepcopy(value)
    read_or_refuse(manifest)


@seeded
@given(st.text(st.sampled_from(SYNTAX[2:22]), max_size=3), st.text(st.sampled_from(SYNTAX[2:22]), max_size=3))
def test_a_password_that_a_template_put_there_unquoted_is_never_shown(before, after):
    secret = SECRET.replace("{key: hunter2}", f"\n  key: {before}hunter2{after}")
    assert "hunter2" not in read_or_refuse(secret + JOB)
