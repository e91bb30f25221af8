"""A small Kubernetes client on plain dicts. It goes through the run's `kubectl proxy`, which authenticates."""

import json

import httpx

from tests.support import workspace

API_VERSIONS = {  # Any other kind is taken to be in the core group.
    "CustomResourceDefinition": "apiextensions.k8s.io/v1",
    "Job": "batch/v1",
    "JobSet": "jobset.x-k8s.io/v1alpha2",
    "PyTorchJob": "kubeflow.org/v1",
    "TrainJob": "trainer.kubeflow.org/v1alpha1",
    "ValidatingWebhookConfiguration": "admissionregistration.k8s.io/v1",
}


class ApiError(Exception):
    def __init__(self, status, message):
        super().__init__(f"{status}: {message}")
        self.status, self.message = status, message


def socket_path():
    return workspace.folder("kubernetes") / "api"


def namespace_prefix():
    """What the names of this run's namespaces start with."""
    return f"{workspace.root().name}-"


def plural(kind):
    word = kind.lower()
    return word[:-1] + "ies" if word.endswith("y") else word + ("es" if word.endswith("s") else "s")


def path(kind, namespace=None, name=None, api_version=None):
    version = api_version or API_VERSIONS.get(kind, "v1")
    parts = ["/api" if version == "v1" else "/apis", version, namespace and f"namespaces/{namespace}", plural(kind)]
    return "/".join(filter(None, [*parts, name]))


class Api:
    def __init__(self):
        transport = httpx.HTTPTransport(uds=str(socket_path()))
        self._http = httpx.Client(base_url="http://localhost", transport=transport, timeout=60, trust_env=False)

    def request(self, method, url, body=None, **query):
        headers = {"Content-Type": "application/merge-patch+json"} if method == "PATCH" else {}
        response = self._http.request(method, url, json=body, params=query, headers=headers)
        if response.is_error:
            is_json = "json" in response.headers.get("Content-Type", "")
            raise ApiError(response.status_code, response.json()["message"] if is_json else response.text)
        return response.json()

    def get(self, kind, name, namespace=None):
        """The object, or None."""
        return self._unless_missing("GET", path(kind, namespace, name))

    def list(self, kind, namespace=None, selector=""):
        return self.request("GET", path(kind, namespace), labelSelector=selector)["items"]

    def create(self, manifest, namespace=None, **query):
        url = path(manifest["kind"], namespace, api_version=manifest["apiVersion"])
        return self.request("POST", url, manifest, fieldValidation="Strict", **query)

    def patch(self, kind, name, namespace, changes):
        return self.request("PATCH", path(kind, namespace, name), changes)

    def delete(self, kind, name, namespace=None, **query):
        self._unless_missing("DELETE", path(kind, namespace, name), **{"propagationPolicy": "Background", **query})

    def watch(self, kind, selector=""):
        """Yield (event type, object), in all namespaces, starting with what exists."""
        listing = self.request("GET", path(kind), labelSelector=selector)
        yield from (("ADDED", item) for item in listing["items"])
        version = listing["metadata"]["resourceVersion"]
        while True:
            query = {"watch": True, "allowWatchBookmarks": True, "labelSelector": selector, "resourceVersion": version}
            with self._http.stream("GET", path(kind), params=query, timeout=None) as response:
                for event in map(json.loads, response.raise_for_status().iter_lines()):
                    if event["type"] == "ERROR":
                        raise ApiError(event["object"]["code"], event["object"]["message"])
                    version = event["object"]["metadata"]["resourceVersion"]
                    if event["type"] != "BOOKMARK":
                        yield event["type"], event["object"]

    def _unless_missing(self, method, url, **query):
        try:
            return self.request(method, url, **query)
        except ApiError as error:
            if error.status != 404:
                raise
            return None
