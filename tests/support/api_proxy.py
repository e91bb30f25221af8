"""A proxy on loopback in front of the real API server, which has the faults that a real one has only now and then."""

import asyncio
import itertools
import json
import sys
import threading
import time
from collections import Counter

import aiohttp
from aiohttp import web

from tests.support import kube_api

TOKEN_SECONDS = 5
# As with EKS and GKE. The token is its own time of expiry, of which the client is not told.
PLUGIN = (
    "import json, time; print(json.dumps({'apiVersion': 'client.authentication.k8s.io/v1', 'kind': 'ExecCredential',"
    f" 'status': {{'token': str(time.time() + {TOKEN_SECONDS})}}}}))"
)
GONE = {"type": "ERROR", "object": {"kind": "Status", "code": 410, "reason": "Expired", "message": "too old"}}


class ApiProxy:
    def __init__(self):
        self.served = Counter()  # by status
        self._down = False
        self._throttled = itertools.repeat(False)
        self._stale_watches = 0
        self._transports = set()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._port = self._call(self._start())

    def connection(self):
        """The fields of an Airflow connection through the proxy."""
        plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": sys.executable, "args": ["-Sc", PLUGIN]}
        config = {
            "current-context": "proxy",
            "contexts": [{"name": "proxy", "context": {"cluster": "proxy", "user": "proxy"}}],
            "clusters": [{"name": "proxy", "cluster": {"server": f"http://127.0.0.1:{self._port}"}}],
            "users": [{"name": "proxy", "user": {"exec": plugin}}],
        }
        return {"conn_type": "kubernetes", "extra": {"kube_config": json.dumps(config)}}

    def cut_connections(self):
        for transport in list(self._transports):
            self._loop.call_soon_threadsafe(transport.abort)

    def go_down(self):
        self._down = True
        self.cut_connections()

    def come_back(self):
        """The next watches find that the versions that they ask for are gone."""
        self._down, self._stale_watches = False, 2

    def throttle(self):
        self._throttled = itertools.cycle([True, False, False])

    def close(self):
        self.go_down()
        self._call(self._runner.cleanup())
        self._call(self._session.close())
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _call(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _start(self):
        connector = aiohttp.UnixConnector(str(kube_api.socket_path()), limit=0)
        self._session = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())
        app = web.Application(client_max_size=2**24)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        return self._runner.addresses[0][1]

    async def _handle(self, request):
        self._transports.add(request.transport)
        if self._down:
            request.transport.abort()
            return web.Response()
        if float(request.headers.get("Authorization", "0").split()[-1]) < time.time():
            return self._refuse(401, "Unauthorized")
        if next(self._throttled):
            return self._refuse(429, "Too many requests", {"Retry-After": "1"})
        if "watch" in request.query and self._stale_watches:
            self._stale_watches -= 1
            self.served[410] += 1
            return web.Response(text=json.dumps(GONE) + "\n", content_type="application/json")
        return await self._forward(request)

    def _refuse(self, status, message, headers=None):
        self.served[status] += 1
        return web.json_response({"kind": "Status", "code": status, "message": message}, status=status, headers=headers)

    async def _forward(self, request):
        headers = {name: request.headers[name] for name in ("Accept", "Content-Type") if name in request.headers}
        url, body = f"http://localhost{request.raw_path}", await request.read()
        async with self._session.request(request.method, url, headers=headers, data=body or None) as answer:
            self.served[answer.status] += 1
            response = web.StreamResponse(status=answer.status, headers={"Content-Type": answer.content_type})
            await response.prepare(request)
            async for chunk in answer.content.iter_any():
                await response.write(chunk)
            return response
