"""The test bed's Kubernetes nodes, and their faults. Every fault is repaired when the test ends."""

from tests.support import bed, kube_api, turns
from tests.support.waiting import wait_until


class Nodes:
    names = ("node1", "node2", "node3")
    gpus = 8  # on each

    def __init__(self, cluster):
        self._cluster = cluster

    def power_off(self, node):
        turns.disturb(lambda: self.power_on(node))
        bed.control("power-off", node)

    def power_on(self, node):
        """Boot the node, with its disk as it was. If its Node object was deleted, it joins the cluster anew."""
        bed.control("power-on", node)
        self._wait_until_usable(node)

    def reboot(self, node):
        self.power_off(node)
        self.power_on(node)

    def reclaim(self, node):
        """What a cloud does to a spot machine."""
        self.power_off(node)
        self._cluster.request("DELETE", kube_api.path("Node", None, node))

    def unplug(self, node):
        """Cut the node's network. Its pods run on, and still have the shared disk."""
        turns.disturb(lambda: self.plug(node))
        bed.control("unplug", node)

    def plug(self, node):
        bed.control("plug", node)
        self._wait_until_usable(node)

    def cordon(self, node):
        turns.disturb(lambda: self.uncordon(node))
        self._cluster.kubectl("cordon", node)

    def uncordon(self, node):
        self._cluster.kubectl("uncordon", node)

    def drain(self, node, namespace):
        """Cordon the node, and evict the namespace's pods from it."""
        self.cordon(node)
        for pod in self._cluster.list("Pod", namespace):
            if pod["spec"].get("nodeName") == node:
                self._cluster.evict(pod["metadata"]["name"], namespace)

    def processes(self, node, containing):
        """The command lines of the node's live processes, those in its pods included. It needs no network."""
        rows = bed.control("on", node, "ps", "-eww", "-o", "stat=,args=").stdout.splitlines()
        return [row.split(maxsplit=1)[1] for row in rows if row[0] != "Z" and containing in row]

    def _wait_until_usable(self, node):
        def is_usable():
            taints = self._cluster.get("Node", node)["spec"].get("taints", ())
            return all(taint["key"] == "node.kubernetes.io/unschedulable" for taint in taints)

        wait_until(is_usable, f"{node} to take pods again", timeout=180)
