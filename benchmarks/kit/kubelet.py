"""A simulated kubelet, behind the real API server. It runs no container: it makes up what a pod's agent would say.

    python -m benchmarks.kit.kubelet API_SOCKET PORT CERTIFICATE

Every pod is running as soon as it is bound to the node, and gives a status every 30 s, as a quiet agent does. After
`POST /finish/NAMESPACE?lines=N`, each pod there prints N lines as fast as they are read, and succeeds. The lines
come in events of 50, with new metrics after each 1,000, as from a script that prints 1,000 a second.
"""

import asyncio
import json
import ssl
import sys
import time
from contextlib import suppress
from datetime import datetime, timezone

import aiohttp
from aiohttp import web

NAME, ADDRESS = "simulated", "10.77.0.1"
STATUS_INTERVAL = 30
LINES_PER_EVENT, LINES_PER_STATUS = 50, 1000
LINES = json.dumps(["loss 0.693147 ".ljust(80, ".")] * LINES_PER_EVENT)
LINE_SPACING = 1e-5  # between their stamps


def stamp(at):
    return datetime.fromtimestamp(at, timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%f000Z")


class Pod:
    def __init__(self, manifest):
        metadata = manifest["metadata"]
        self.path = f"/api/v1/namespaces/{metadata['namespace']}/pods/{metadata['name']}"
        self.container = manifest["spec"]["containers"][0]
        self.node = int(metadata["annotations"]["batch.kubernetes.io/job-completion-index"])
        self.born, self.finished_at, self.lines = time.time(), None, 0
        self.finishing = asyncio.Event()

    def status(self, state, at, lines):
        age = round(at - self.born, 3)
        progress = {"step": lines, "metrics": {"loss": 1 / lines}} if lines else {}
        return {"state": state, "node": self.node, "host": NAME, "age": age, "ran": age, "lines": lines, **progress}

    def report(self):
        """The pod's status, for the API server."""
        state = {"running": {"startedAt": stamp(self.born)}}
        if self.finished_at:
            verdict = json.dumps(self.status("succeeded", self.finished_at, self.lines))
            state = {"running": None, "terminated": {"exitCode": 0, "reason": "Completed", "message": verdict}}
        ready = not self.finished_at
        container = {"name": self.container["name"], "image": self.container["image"], "imageID": "", "restartCount": 0}
        return {
            "phase": "Running" if ready else "Succeeded",
            "conditions": [{"type": kind, "status": str(ready)} for kind in ("Ready", "ContainersReady")],
            "containerStatuses": [{**container, "ready": ready, "state": state}],
        }

    async def log(self, since, follow):
        at = self.born
        while at <= (self.finished_at or time.time()) or (follow and await self._is_quiet_until(at)):
            if stamp(at) >= since:
                yield self._status_event("running", at, 0)
            at += STATUS_INTERVAL
        if not self.finished_at:
            return
        for first in range(0, self.lines, LINES_PER_STATUS):
            end = min(first + LINES_PER_STATUS, self.lines)
            events = [*map(self._lines_event, range(first, end, LINES_PER_EVENT))]
            events.append(self._status_event("running", self._printed_at(end - 1), end))
            yield "".join(event for event in events if event >= since)
        yield self._status_event("succeeded", self._printed_at(self.lines), self.lines)

    async def _is_quiet_until(self, at):
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self.finishing.wait(), at - time.time())
        return not self.finished_at

    def _printed_at(self, line):
        return self.finished_at + line * LINE_SPACING

    def _status_event(self, state, at, lines):
        return f"{stamp(at)} {json.dumps({'v': 1, 'n': lines, 'status': self.status(state, at, lines)})}\n"

    def _lines_event(self, first):
        return f'{stamp(self._printed_at(first))} {{"v":1,"n":{first},"tag":"rank {self.node}","lines":{LINES}}}\n'


class Kubelet:
    def __init__(self, api, port):
        self._api, self._port, self._pods = api, port, {}

    async def run(self, certificate):
        app = web.Application()
        app.router.add_get("/containerLogs/{namespace}/{pod}/{container}", self._serve_log)
        app.router.add_post("/finish/{namespace}", self._finish)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(certificate)
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, ADDRESS, self._port, ssl_context=tls, backlog=2048).start()
        # The taint keeps the scheduler from putting a real job here.
        taints = [{"key": NAME, "effect": "NoSchedule"}]
        await self._call("POST", "/api/v1/nodes", {"metadata": {"name": NAME}, "spec": {"taints": taints}})
        await asyncio.gather(self._beat(), self._watch())

    async def _beat(self):
        while True:
            status = {
                "addresses": [{"type": "InternalIP", "address": ADDRESS}],
                "daemonEndpoints": {"kubeletEndpoint": {"Port": self._port}},
                "conditions": [{"type": "Ready", "status": "True", "lastHeartbeatTime": stamp(time.time())}],
            }
            await self._call("PATCH", f"/api/v1/nodes/{NAME}/status", {"status": status})
            await asyncio.sleep(10)

    async def _watch(self):
        query = {"watch": "true", "resourceVersion": "0", "fieldSelector": f"spec.nodeName={NAME}"}
        while True:
            async with self._api.get("/api/v1/pods", params=query) as response:
                print("watching", flush=True)
                async for line in response.content:
                    event = json.loads(line)
                    if event["type"] in ("ADDED", "MODIFIED"):
                        await self._sync(event["object"])

    async def _sync(self, manifest):
        key = manifest["metadata"]["namespace"], manifest["metadata"]["name"]
        if "deletionTimestamp" in manifest["metadata"]:
            if pod := self._pods.pop(key, None):
                await self._call("DELETE", pod.path, {"gracePeriodSeconds": 0})
        elif key not in self._pods:
            self._pods[key] = Pod(manifest)
            await self._report(self._pods[key])

    async def _serve_log(self, request):
        pod = self._pods[request.match_info["namespace"], request.match_info["pod"]]
        response = web.StreamResponse()
        await response.prepare(request)
        async for text in pod.log(request.query.get("sinceTime", "").rstrip("Z"), "follow" in request.query):
            await response.write(text.encode())
            await asyncio.sleep(0)
        if pod.finished_at:
            await self._report(pod)
        return response

    async def _finish(self, request):
        for (namespace, _), pod in self._pods.items():
            if namespace == request.match_info["namespace"]:
                pod.finished_at, pod.lines = time.time(), int(request.query["lines"])
                pod.finishing.set()
        return web.Response()

    async def _report(self, pod):
        await self._call("PATCH", f"{pod.path}/status", {"status": pod.report()})

    async def _call(self, method, path, body):
        headers = {"Content-Type": "application/merge-patch+json"} if method == "PATCH" else {}
        async with self._api.request(method, path, json=body, headers=headers) as response:
            answer = await response.text()
            assert response.ok or response.status == 404, answer


async def main(socket, port, certificate):
    options = {"connector": aiohttp.UnixConnector(socket), "timeout": aiohttp.ClientTimeout(), "read_bufsize": 2**20}
    async with aiohttp.ClientSession("http://localhost", **options) as api:
        await Kubelet(api, int(port)).run(certificate)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
