"""Records in a real API server, and the hook."""

import time

import pytest

from airflow_zernel.bridge.connections.clusters import Cluster
from airflow_zernel.core.errors import BadSpec, Conflict, Refused, UnreadableRecord
from airflow_zernel.core.record import RETENTION, Verdict
from airflow_zernel.hooks.kubernetes import ZernelKubernetesHook
from tests.backends.kubernetes.offline import draft


def test_a_record_is_written_and_forgotten_only_by_whoever_read_it_last(ns):
    _, record = draft()

    async def act(backend):
        first = await backend.records.write(record)
        second = await backend.records.write(first.replace(staged=True))
        for stale in (record, first):
            with pytest.raises(Conflict):
                await backend.records.write(stale)
        await backend.records.delete(first)
        assert await backend.records.list("test") == [second]
        assert await backend.records.list("another deployment") == []
        await backend.records.delete(second)
        assert await backend.records.read(record.slot) is None
        with pytest.raises(Conflict):
            await backend.records.write(second)

    ns.with_backend(act)


def test_a_submission_prunes_its_own_deployments_expired_records_with_their_leftovers(ns):
    kept = ns.run(cleanup="never").value["job"]

    async def expire(backend):
        record, long_ago = await backend.records.read(kept), Verdict(at=time.time() - RETENTION - 60)
        await backend.records.write(record.replace(verdict=long_ago))
        return await backend.records.write(draft(record={"verdict": long_ago})[1])

    foreign = ns.with_backend(expire)
    new = ns.run().value["job"]

    ns.wait_until_clean()
    assert ns.names("ConfigMap") == sorted([foreign.slot, new, "kube-root-ca.crt"])


@pytest.mark.parametrize("change", ["it has ended", "another job has the slot", "it is unreadable"])
def test_nothing_is_started_unless_the_stored_record_wants_it(ns, change):
    async def act(backend):
        record = await backend.records.write(draft({"namespace": ns.name})[1])
        if change == "it is unreadable":
            ns.cluster.patch("ConfigMap", record.slot, ns.name, {"data": {"record.json": "{"}})
        else:
            fields = {"verdict": Verdict(at=time.time())} if change == "it has ended" else {"created_at": 1}
            await backend.records.write(record.replace(**fields))
        await backend.start(record, {}, "token")

    ns.with_backend(act)
    assert ns.list("Job") == ns.list("Secret") == []


def test_an_unreadable_record_hides_no_other_and_can_be_replaced(ns):
    async def act(backend):
        bad, good = [await backend.records.write(draft(task={"task_id": name})[1]) for name in ("a", "b")]
        ns.cluster.patch("ConfigMap", bad.slot, ns.name, {"data": None})
        with pytest.raises(UnreadableRecord) as caught:
            await backend.records.read(bad.slot)
        listed = await backend.records.list("test")
        assert (type(listed[0]), listed[0].slot, listed[1]) == (UnreadableRecord, bad.slot, good)
        repaired = await backend.records.write(bad.replace(revision=caught.value.revision))
        assert await backend.records.read(bad.slot) == repaired

    ns.with_backend(act)


def test_a_priority_that_cannot_be_changed_says_why(ns):
    job = ns.run(wait_for_completion=False).value["job"]
    for error, words, arguments in [
        (Refused, "no waiting job", ("", "system-node-critical")),
        (BadSpec, "no PriorityClass 'hihg'", (job, "hihg")),
        (Refused, "in no Kueue or Volcano queue", (job, "system-node-critical")),
    ]:
        with pytest.raises(error, match=words):
            ZernelKubernetesHook(ns.conn_id).set_priority(*arguments)


def test_the_connection_test_needs_a_working_login(ns):
    assert ZernelKubernetesHook(ns.conn_id).test_connection()[0]
    ns.connect({"token": "wrong"})
    works, why = ZernelKubernetesHook(ns.conn_id).test_connection()
    assert not works
    assert "credentials" in why


def test_a_kubeconfig_that_is_missing_or_broken_is_named_and_never_quoted(runner, tmp_path):
    def load(**extra):
        return Cluster(runner.add_connection("broken", "kubernetes", extra)).credentials().load()

    with pytest.raises(Refused, match=f"{tmp_path}/config of the connection broken does not exist"):
        load(kube_config_path=f"{tmp_path}/config")
    with pytest.raises(Refused, match="cannot be loaded") as caught:
        load(kube_config='{"users": [{"token": "t0ps3cret"')
    assert "t0ps3cret" not in str(caught.value)


def test_two_connections_do_not_share_a_configuration(runner):
    def load(name):
        kubeconfig = {
            "current-context": "it",
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "clusters": [{"name": "it", "cluster": {"server": f"https://{name}.invalid"}}],
            "users": [{"name": "it", "user": {"token": name}}],
        }
        return Cluster(runner.add_connection(name, "kubernetes", {"kube_config": kubeconfig})).credentials().load()

    first, second = load("first"), load("second")
    assert (first.host, second.host) == ("https://first.invalid", "https://second.invalid")
    assert first.auth_settings()["BearerToken"]["value"] == "Bearer first"
