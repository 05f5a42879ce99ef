"""A copy of deploy/triton, and the servers that tests and benchmarks start on it."""

import os
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tests.support.service import Client, expect_clean_shutdown, wait_until

ROOT = Path(__file__).parents[2]
MODEL_DIRECTORY = Path("deploy/triton/models/pose")


def copy_deployment(directory):
    """Copy deploy/triton to the same relative path in `directory`, without any converted model."""
    ignore = shutil.ignore_patterns("model.onnx*", "*.engine*", "__pycache__")
    shutil.copytree(ROOT / "deploy/triton", directory / "deploy/triton", ignore=ignore)


def find_free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def run_http_server(command, port, directory, environment=None):
    """Run `command` in `directory` until it serves the model on `port`, and yield a client.

    The client has the server's `pid` and `log_path`. SIGTERM must give exit status 0. The process group is killed in
    any case, as it includes the instances.
    """
    log_path = directory / f"server-{port}.log"
    with log_path.open("w") as log:
        process = subprocess.Popen(
            command, cwd=directory, env=environment, stdout=log, stderr=log, start_new_session=True
        )
    client = Client(port)
    client.pid = process.pid
    client.log_path = log_path

    def is_ready():
        assert process.poll() is None, f"the server exited with status {process.returncode}"
        with suppress(ConnectionError):
            return client.send_request("/v2/models/pose")[0] == 200

    try:
        with expect_clean_shutdown(process, log_path):
            wait_until(is_ready, 300)
            yield client
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
