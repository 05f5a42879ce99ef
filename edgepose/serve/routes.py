"""The HTTP request handlers. docs/serve.md describes the endpoints."""

from __future__ import annotations

import asyncio
import socket
import threading
import time
from concurrent.futures import Executor
from contextlib import suppress
from pathlib import Path
from typing import Awaitable, Callable, Iterable

from aiohttp import web
from prometheus_client import generate_latest

from edgepose.errors import EdgePoseError, InputError
from edgepose.runtime.estimator import PoseEstimator
from edgepose.serve.access import AccessPolicy
from edgepose.serve.feeds import Feed, Feeds, FeedState, serialize_feeds
from edgepose.serve.metrics import Metrics
from edgepose.serve.preview import Preview
from edgepose.serve.responses import ConcurrencyLimiter, HttpError, build_json_response, to_compact_json
from edgepose.serve.uploads import defer_continue, estimate_upload, read_upload

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

MAX_STREAMS = 32
MAX_VIEWERS = 32
MAX_UPLOADS = 16
_STALL_TIMEOUT_SECONDS = 30.0
_WRITE_TIMEOUT_SECONDS = 30.0
_KEEPALIVE_SECONDS = 5.0
_STREAM_BUFFER_BYTES = 32 << 10
_PAGE_DIRECTORY = Path(__file__).with_name("page")
# These contain no camera data and include the sign-in form, so they need no token.
_STATIC_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    **{f"/{script.name}": (script.name, "text/javascript") for script in _PAGE_DIRECTORY.glob("*.js")},
}
_RESPONSE_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Server": "edgepose",
    "X-Content-Type-Options": "nosniff",
}


class Routes:
    """The request handlers. Construct it on the event loop's thread. `upload_executor` processes uploads."""

    def __init__(
        self, estimator: PoseEstimator, camera_names: Iterable[str], access: AccessPolicy, upload_executor: Executor
    ) -> None:
        self._estimator = estimator
        self._access = access
        self._upload_executor = upload_executor
        self._skeleton_json = to_compact_json(estimator.skeleton.to_dict())
        self._stream_limiter = ConcurrencyLimiter("streams", MAX_STREAMS)
        self._viewer_limiter = ConcurrencyLimiter("viewers", MAX_VIEWERS)
        self._upload_limiter = ConcurrencyLimiter("uploads", MAX_UPLOADS)
        self._upload_lock = threading.Lock()
        self.feeds = Feeds(camera_names)
        limiters = [self._stream_limiter, self._viewer_limiter, self._upload_limiter]
        self.metrics = Metrics(self.feeds, limiters, estimator.backend, estimator.precision)
        self._preview = Preview(self.feeds, self._skeleton_json, self.metrics)
        self.last_heartbeat_time = time.monotonic()

    def build_application(self) -> web.Application:
        app = web.Application(middlewares=[self._authorize_request])
        app.on_response_prepare.append(self._prepare_response)
        app.add_routes(
            [
                *(web.get(path, self._handle_static_file) for path in _STATIC_FILES),
                web.get("/view", self._handle_view),
                web.get("/poses", self._handle_poses),
                web.post("/poses", self._handle_upload, expect_handler=defer_continue),
                web.get("/poses/stream", self._handle_stream, allow_head=False),
                web.get("/healthz", self._handle_health),
                web.get("/metrics", self._handle_metrics),
            ]
        )
        return app

    @web.middleware
    async def _authorize_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            self._access.check_request(request, is_public=request.path in _STATIC_FILES)
            return await handler(request)
        except HttpError as error:
            response = build_json_response({"error": str(error)}, error.status, error.headers)
        except EdgePoseError as error:
            response = build_json_response({"error": str(error)}, 400 if isinstance(error, InputError) else 500)
        except web.HTTPNotFound:
            response = build_json_response(
                {"error": "no such path; use /, /poses, /poses/stream, /healthz or /metrics"}, 404
            )
        if request.can_read_body:
            response.force_close()
        return response

    async def _prepare_response(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_RESPONSE_HEADERS)
        self.metrics.responses.labels(response.status).inc()

    async def _handle_static_file(self, request: web.Request) -> web.Response:
        name, content_type = _STATIC_FILES[request.path]
        return web.Response(body=(_PAGE_DIRECTORY / name).read_bytes(), content_type=content_type, charset="utf-8")

    async def _handle_view(self, request: web.Request) -> web.Response:
        with self._viewer_limiter:
            return await self._preview.get_next_view(request.query.get("after"))

    def _select_feeds(self, request: web.Request) -> list[Feed]:
        feeds = self.feeds.by_name
        names = dict.fromkeys(request.query.getall("camera", feeds))
        if not names.keys() <= feeds.keys():
            raise HttpError(404, f"no camera has that name; use one of {', '.join(feeds)}")
        return [feeds[name] for name in names]

    async def _handle_poses(self, request: web.Request) -> web.StreamResponse:
        if request.method == "GET" and "text/event-stream" in request.headers.get("Accept", ""):
            return await self._handle_stream(request)
        return web.json_response(text=serialize_feeds(self._select_feeds(request), self._skeleton_json))

    async def _handle_stream(self, request: web.Request) -> web.StreamResponse:
        feeds = self._select_feeds(request)
        transport = request.transport
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "X-Accel-Buffering": "no"})
        if transport is None:
            return response
        with self._stream_limiter, suppress(ConnectionError, asyncio.TimeoutError):
            # With the default buffer size, the kernel would queue megabytes of stale poses for a slow client.
            transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _STREAM_BUFFER_BYTES)
            await response.prepare(request)
            sent_version = -1
            last_write_time = time.monotonic()
            while not transport.is_closing():
                events = "".join(
                    f"data: {feed.to_json(sent_version)}\n\n" for feed in feeds if feed.version > sent_version
                )
                sent_version = self.feeds.version
                if events or time.monotonic() - last_write_time >= _KEEPALIVE_SECONDS:
                    await asyncio.wait_for(response.write((events or ":\n\n").encode()), _WRITE_TIMEOUT_SECONDS)
                    last_write_time = time.monotonic()
                await self.feeds.wait_for_update(sent_version, 1.0)
        transport.abort()  # a graceful close would wait for the client to read
        return response

    async def _handle_upload(self, request: web.Request) -> web.Response:
        with self._upload_limiter:
            data = await read_upload(request)
            loop = asyncio.get_running_loop()
            record = await loop.run_in_executor(
                self._upload_executor, estimate_upload, data, self._estimator, self._upload_lock
            )
            return build_json_response(record)

    async def _handle_health(self, request: web.Request) -> web.Response:
        """Report health. A lost camera is not a failure: a restart would not fix it, and would interrupt the others."""
        states = {name: feed.state for name, feed in self.feeds.by_name.items()}
        is_stalled = time.monotonic() - self.last_heartbeat_time > _STALL_TIMEOUT_SECONDS
        status = "stuck" if is_stalled else "ok" if set(states.values()) <= {FeedState.LIVE} else "degraded"
        camera_states = {name: state.value for name, state in states.items()}
        return build_json_response({"status": status, "cameras": camera_states}, 503 if is_stalled else 200)

    async def _handle_metrics(self, request: web.Request) -> web.Response:
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=generate_latest(self.metrics.registry), headers=headers)
