"""Count what a client asks of the test bed, from the servers' own logs."""

import json
from collections import Counter

from tests.support import bed


class ApiRequests:
    """Those that are made, in one namespace, through `connection`."""

    conn_id = "counted_k8s"

    def __init__(self, namespace):
        self._namespace, self._log = namespace, bed.state() / "kubernetes/requests.jsonl"
        self._offset = 0

    @staticmethod
    def connection():
        path = bed.state() / "kubernetes/counted.kubeconfig"
        return {"conn_type": "kubernetes", "extra": {"kube_config_path": str(path)}}

    def take(self):
        """Those since the last call, such as `{"watch pods": 1, "get pods/log": 2}`."""
        with self._log.open("rb") as file:
            file.seek(self._offset)
            lines = [line for line in file if line.endswith(b"\n")]
        self._offset += sum(map(len, lines))
        requests = ((event["verb"], event.get("objectRef", {})) for event in map(json.loads, lines))
        return Counter(
            f"{verb} {subject['resource']}/{subject.get('subresource', '')}".rstrip("/")
            for verb, subject in requests
            if subject.get("namespace") == self._namespace
        )


def logins(host):
    """How many the host has accepted so far, from anyone."""
    return (bed.state() / f"logs/{host}.log").read_text().count("Accepted publickey")
