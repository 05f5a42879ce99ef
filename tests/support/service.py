"""`edgepose serve` as a subprocess, an HTTP client, and a fake camera capture."""

import http.client
import json
import math
import os
import re
import subprocess
import sys
import time
import types
from contextlib import closing, contextmanager

import numpy as np


def wait_until(condition, timeout=90):
    """Return the first truthy result of `condition`. `timeout`, in seconds, only ends a failing test, so it is long."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition is still false after {timeout} s"
        time.sleep(0.02)
    return result


class ScriptedCapture:
    """A fake `cv2.VideoCapture` that calls `wait` before each grab, and fails after `frames` frames."""

    def __init__(self, frames=math.inf, wait=lambda: time.sleep(0.01)):
        self._remaining_frames = frames
        self._wait = wait

    def grab(self):
        self._wait()
        self._remaining_frames -= 1
        return self._remaining_frames >= 0

    def retrieve(self):
        return True, np.zeros((32, 48, 3), np.uint8)

    def get(self, name):
        return 100.0

    def release(self):
        pass


class Client:
    def __init__(self, port, token=None):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}

    @contextmanager
    def open(self, path, body=None, headers=()):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=90)) as connection:
            connection.request("GET" if body is None else "POST", path, body, {**self._headers, **dict(headers)})
            with connection.getresponse() as response:
                yield response

    def send_request(self, path, body=None, headers=()):
        """Return the status and the body of a GET of `path`, or of a POST if `body` is given."""
        with self.open(path, body, headers) as response:
            return response.status, response.read()

    def get_json(self, path):
        return json.loads(self.send_request(path)[1])

    def get_metric(self, name):
        """Return the sum of the metric `name` over all its labels."""
        return sum(map(float, re.findall(rf"(?m)^{name}(?:{{.*}})? (\S+)$", self.send_request("/metrics")[1].decode())))


def read_events(response):
    return (json.loads(line[6:]) for line in response if line.startswith(b"data: "))


@contextmanager
def run_server(estimator, states, token=None, port=0):
    """Serve cameras with these `states` in this process. Yield a client, whose `publish` gives a camera a result."""
    from edgepose.runtime.streaming import PosedFrame
    from edgepose.serve.access import AccessPolicy, bind_socket
    from edgepose.serve.server import Server

    source = types.SimpleNamespace(get_camera_states=states.copy)
    frame = np.full((360, 640, 3), 128, np.uint8)
    access = AccessPolicy(token, [])
    with bind_socket("127.0.0.1", port, None) as listener, closing(
        Server(listener, access, estimator, source)
    ) as server:
        client = Client(listener.getsockname()[1], token)
        client.publish = lambda name, poses: server.publish(PosedFrame(frame, poses, 0, time.monotonic(), name, 0))
        yield client


@contextmanager
def expect_clean_shutdown(process, log_path):
    """After the block, require exit status 0 from SIGTERM to `process`. On any failure, print `log_path`."""
    try:
        yield
        process.terminate()
        assert process.wait(60) == 0
    except Exception:
        print(log_path.read_text(), file=sys.stderr)
        raise


@contextmanager
def run_serve_command(arguments, log_path, token=None):
    """Run `edgepose serve` with its output in `log_path`, and yield a client. SIGTERM must give exit status 0."""
    command = [sys.executable, "-m", "edgepose", "-v", "serve", "--port", "0", *map(str, arguments)]
    with log_path.open("w") as output:
        environment = {**os.environ, **({"EDGEPOSE_TOKEN": token} if token else {})}
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)

    def find_address():
        assert process.poll() is None
        return re.search(r"serving on http://[\d.]+:(\d+)/", log_path.read_text())

    try:
        with expect_clean_shutdown(process, log_path):
            yield Client(int(wait_until(find_address, 600)[1]), token)
    finally:
        process.kill()
        process.wait()
