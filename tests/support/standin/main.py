"""The stand-in's loop: watch this run's namespaces, and pass over a job whenever it or a child changes."""

import queue
import sys
import threading
import traceback
from collections import defaultdict

from tests.support import kube_api
from tests.support.standin import objects
from tests.support.standin.reconcile import Pass

RETRY_SECONDS = 1
CHILDREN = ",".join(f"{key}={value}" for key, value in objects.OPERATOR.items())


class Controller:
    def __init__(self, init_image):
        self._init_image = init_image
        self._api = kube_api.Api()
        self._events = queue.Queue()
        self._jobs = {}
        self._children = defaultdict(dict)
        self._to_retry = set()

    def run(self):
        for kind, selector in (("Pod", CHILDREN), ("Service", CHILDREN), ("PyTorchJob", "")):
            # Children come first, so that a restart does not take them for missing.
            for item in self._api.list(kind, selector=selector):
                self._events.put((kind, "ADDED", item))
            threading.Thread(target=self._watch, args=(kind, selector), daemon=True).start()
        while True:
            try:
                event = self._events.get(timeout=RETRY_SECONDS)
            except queue.Empty:
                for uid in list(self._to_retry):
                    self._reconcile(uid)
                continue
            if isinstance(event, Exception):
                raise event
            if event[2]["metadata"]["namespace"].startswith(kube_api.namespace_prefix()):
                self._reconcile(self._remember(*event))

    def _watch(self, kind, selector):
        try:
            for change, item in self._api.watch(kind, selector):
                self._events.put((kind, change, item))
        except Exception as error:
            self._events.put(error)

    def _remember(self, kind, change, item):
        """Update what is known, and return the uid of the job concerned."""
        metadata = item["metadata"]
        if kind == "PyTorchJob":
            uid = metadata["uid"]
            known, key = self._jobs, uid
        else:
            uid = next((owner["uid"] for owner in metadata.get("ownerReferences", [])), None)
            known, key = self._children[uid], (kind, metadata["name"])
        if key not in known or _version(item) >= _version(known[key]):  # Our own writes are known before their events.
            known[key] = item
            if change == "DELETED":
                del known[key]
        return uid

    def _reconcile(self, uid):
        self._to_retry.discard(uid)
        job = self._jobs.get(uid)
        if job is None or "deletionTimestamp" in job["metadata"]:
            return
        try:
            self._jobs[uid] = Pass(self._api, job, self._children[uid], self._init_image).run()
        except kube_api.ApiError as error:
            print(f"{job['metadata']['namespace']}/{job['metadata']['name']}: {error}")
            self._to_retry.add(uid)
        except KeyError:  # A job that the stand-in does not cover must not stop the others.
            traceback.print_exc()


def _version(item):
    return int(item["metadata"]["resourceVersion"])


if __name__ == "__main__":
    Controller(sys.argv[1]).run()
