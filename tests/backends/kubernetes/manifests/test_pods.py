"""What a watch remembers of a job that goes through many pods."""

from airflow_zernel.backends.kubernetes.manifests.pods import MAX_GONE_PODS, PodSet


def pod(number):
    ended = {"exitCode": 0, "startedAt": f"{2030 + number}-01-01T00:00:00Z"}
    status = {"phase": "Succeeded", "containerStatuses": [{"name": "main", "state": {"terminated": ended}}]}
    return {"metadata": {"name": f"pod-{number}", "uid": str(number)}, "spec": {}, "status": status}


def test_old_pods_are_forgotten_but_not_the_first_and_no_number_is_used_twice():
    pods, numbers = PodSet({"3": 0, "went unseen": 1}, needed=2), []
    for number in range(3 * MAX_GONE_PODS):
        numbers.append(pods.update(pod(number), gone=True).index)
        pods.forget_old()

    assert (len(pods.all), pods.count, pods.unseen) == (MAX_GONE_PODS + 3, 3 * MAX_GONE_PODS, 1)
    assert pods.all[0].name == "pod-0"
    assert (numbers[:5], len(set(numbers))) == ([2, 3, 4, 0, 5], len(numbers))
