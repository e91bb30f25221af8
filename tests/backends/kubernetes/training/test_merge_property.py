"""Whatever the connection's template, the task's and the arguments say, the pod keeps the documented rules."""

import copy
from itertools import combinations

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from airflow_zernel.backends.kubernetes.training.strategy import builder_for
from airflow_zernel.core.errors import BadSpec
from tests.backends.kubernetes.offline import REQUIRED, draft, env, main, mounted, required_keys

seeded = settings(derandomize=True, deadline=None, max_examples=50, suppress_health_check=[HealthCheck.too_slow])

# Few of each, so that the layers often name the same thing.
WORDS, PATHS = "abc", ("/data", "/ckpt", "/dev/shm")
words, paths = st.sampled_from(WORDS), st.sampled_from(PATHS)
word_map = st.dictionaries(words, words)
ALL_NODES = [set(labels) for count in range(len(WORDS) + 1) for labels in combinations(WORDS, count)]


@st.composite
def templates(draw):
    mounts = draw(st.dictionaries(paths, words))
    container = {
        "name": draw(st.sampled_from(["base", "pytorch", "other"])),
        "env": [{"name": name, "value": value} for name, value in draw(word_map).items()],
        "volumeMounts": [{"name": name, "mountPath": path} for path, name in mounts.items()],
    }
    claims = {name: {"claimName": draw(words), "readOnly": draw(st.booleans())} for name in sorted({*mounts.values()})}
    spec = {
        "containers": [container, *({"name": name, "image": name} for name in draw(st.lists(words, unique=True)))],
        "volumes": [{"name": name, "persistentVolumeClaim": claim} for name, claim in claims.items()],
        "nodeSelector": draw(word_map),
        "tolerations": [{"key": key} for key in draw(st.lists(words, unique=True))],
        "restartPolicy": draw(st.sampled_from(["Always", "OnFailure"])),
    }
    if terms := draw(st.lists(st.lists(words, unique=True), max_size=3)):
        rules = [{"matchExpressions": [{"key": key, "operator": "Exists"} for key in keys]} for keys in terms]
        spec["affinity"] = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": rules}}}
    return {"metadata": {"labels": draw(word_map)}, "spec": spec}


arguments = st.fixed_dictionaries(
    {"labels": word_map, "node_selector": word_map, "volumes": st.dictionaries(paths, words.map("pvc:{}".format))}
)


def job_of(options, defaults=None):
    return builder_for(draft(options, defaults=defaults, nodes=2)[1]).job((), lambda warning: None)


def pod_of(site, own, options):
    return job_of({**options, "pod_template": own}, {"pod_template": site})["spec"]["template"]


def nodes_for(template):
    """Those that its required affinity allows, as the scheduler reads it: an empty term matches none."""
    if "affinity" not in template["spec"]:
        return ALL_NODES
    return [node for node in ALL_NODES if any(keys and node >= set(keys) for keys in required_keys(template["spec"]))]


def by(field, items):
    return {item[field]: item for item in items}


@seeded
@given(templates(), templates(), arguments)
def test_the_later_layer_wins_and_the_rest_stays(site, own, options):
    before = copy.deepcopy((site, own, options))
    result = pod_of(site, own, options)
    spec, lower, upper = result["spec"], site["spec"], own["spec"]

    assert env(main(result)) == env(main(site)) | env(main(own))
    assert spec.get("nodeSelector") == lower["nodeSelector"] | upper["nodeSelector"] | options["node_selector"]
    labels = site["metadata"]["labels"] | own["metadata"]["labels"] | options["labels"]
    assert labels.items() <= result["metadata"]["labels"].items()
    assert by("key", spec["tolerations"]) == by("key", lower["tolerations"] + upper["tolerations"])
    assert by("name", spec["containers"][1:]) == by("name", lower["containers"][1:] + upper["containers"][1:])
    assert nodes_for(result) == [node for node in nodes_for(site) if node in nodes_for(own)]
    assert (spec["restartPolicy"], main(result)["image"]) == ("Never", "ranker:1")
    assert (site, own, options) == before


@seeded
@given(templates(), templates(), arguments)
def test_each_path_gets_the_claim_that_was_meant_and_each_claim_one_volume(site, own, options):
    result = pod_of(site, own, options)
    volumes = by("name", site["spec"]["volumes"] + own["spec"]["volumes"])
    mounts = by("mountPath", main(site)["volumeMounts"] + main(own)["volumeMounts"])
    meant = {path: volumes[mount["name"]]["persistentVolumeClaim"] for path, mount in mounts.items()}
    meant |= {path: {"claimName": text[len("pvc:") :], "readOnly": False} for path, text in options["volumes"].items()}

    for path, claim in meant.items():
        found = mounted(result, path)
        is_read_only = bool(found.get("readOnly") or found["persistentVolumeClaim"].get("readOnly"))
        assert {"claimName": found["persistentVolumeClaim"]["claimName"], "readOnly": is_read_only} == claim
    claims = [each["persistentVolumeClaim"] for each in result["spec"]["volumes"] if "persistentVolumeClaim" in each]
    assert len(claims) == len(by("claimName", claims))


def places(value):
    """Every (container, key) of a nested value."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


WRONG = [None, 7, True, "text", [], ["text"], [{}], {}, {"name": {}}]
KINDS = [{"kind": "Job", "volcano_queue": "a"}, {"kind": "PyTorchJob"}, {"kind": "TrainJob", "runtime": "a"}]


@settings(seeded, max_examples=150)
@given(templates(), st.data(), st.sampled_from(WRONG), st.sampled_from(KINDS))
def test_a_value_of_the_wrong_shape_is_refused_by_name_or_left_to_the_cluster(site, data, wrong, kind):
    del site["spec"]["restartPolicy"]  # A TrainJob would refuse it, and look no further.
    own = copy.deepcopy(site)
    found = list(places(own))
    holder, key = found[data.draw(st.integers(0, len(found) - 1))]
    holder[key] = wrong

    try:
        job = job_of({**kind, "pod_template": own, "volumes": {"/more": "pvc:a"}}, {"pod_template": site})
    except BadSpec as error:
        assert str(error).startswith("pod_template")
    else:
        assert job["kind"] == kind["kind"]
