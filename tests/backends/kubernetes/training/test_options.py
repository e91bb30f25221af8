"""The rules for a target's arguments, and the stored target that is free of them."""

from pathlib import Path

import pytest

from airflow_zernel.backends.kubernetes.training.building.arguments import TargetArguments, resolve
from airflow_zernel.backends.kubernetes.training.building.options import TargetOptions
from airflow_zernel.core.errors import BadSpec


def test_every_stored_option_has_its_rule():
    assert TargetOptions.model_fields.keys() - {"version"} == TargetArguments.model_fields.keys()


def test_a_stored_target_that_todays_rules_refuse_still_opens():
    target = {"memory": {"limit": "64"}, "labels": {"team": "not a label"}, "topology": {"required": "rack"}}
    with pytest.raises(BadSpec):
        resolve(target, {}, Path())
    assert resolve({**target, "version": 1}, {}, Path()).as_target().items() >= target.items()


@pytest.mark.parametrize(
    ("target", "defaults", "blamed"),
    [
        ({}, {"cpu": "many", "shm": "1Gi"}, "cpu"),
        ({"kueue_queue": "a"}, {"volcano_queue": "b", "cpu": 1}, "volcano_queue"),
        ({"shm": "1 and cpu: 2"}, {"cpu": 1}, ""),
    ],
)
def test_an_error_names_only_the_connections_defaults_that_are_at_fault(target, defaults, blamed):
    with pytest.raises(BadSpec) as caught:
        resolve(target, defaults, Path())
    assert str(caught.value).partition("The connection's defaults set ")[2].rstrip(".") == blamed
