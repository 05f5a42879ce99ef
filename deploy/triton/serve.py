"""Serve the model repository beside this file on loopback, with the Triton server from `nvidia-pytriton`.

python deploy/triton/serve.py [OPTIONS OF tritonserver]
"""

from __future__ import annotations

import ctypes.util
import importlib.util
import os
import re
import runpy
import secrets
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path
from typing import Sequence

from edgepose import EdgePoseError, InputError, MissingDependencyError
from edgepose.model_files.engine_file import load_engines
from edgepose.model_files.onnx_file import parse_networks

REPOSITORY = Path(__file__).resolve().parent / "models"
_STUB_NAME = "triton_python_backend_stub"
_PYTHON_VERSION = sysconfig.get_python_version()
_LIBRARY_DIRECTORY = sysconfig.get_config_var("LIBDIR")
# These let a client map the server's shared memory, or change what it logs and traces.
_RESTRICTED_APIS = "shared-memory,logging,trace"


def find_server_directory() -> Path:
    package = importlib.util.find_spec("pytriton")
    if package is None or package.origin is None:
        raise MissingDependencyError("the Triton server is not installed; run `pip install nvidia-pytriton`")
    return Path(package.origin).with_name("tritonserver")


def check_path_characters(path: Path) -> None:
    """Raise `InputError` if a shell would interpret `path`, as this server passes paths to bash without quotes."""
    match = re.search(r"[^\w@%+=:,./-]", str(path))
    if match:
        raise InputError(f"Triton cannot start from {str(path)!r}, which contains {match[0]!r}; move that directory")


def check_model_file() -> None:
    """Raise `ModelError` if the newest version's model is absent or damaged. Triton would bury that in its log."""
    directory = max(REPOSITORY.glob("pose/[0-9]*"), key=lambda path: int(path.name))
    path = runpy.run_path(str(directory / "pose_service.py"))["find_model_file"](directory)
    if path.suffix == ".engine":
        load_engines(path)
    else:
        parse_networks(path.read_bytes(), path)


def install_stub(server_directory: Path) -> None:
    """Link the stub, the executable that embeds this Python version, into the Python backend's directory."""
    stub_path = server_directory / "python_backend_stubs" / _PYTHON_VERSION / _STUB_NAME
    if not stub_path.exists():
        versions = ", ".join(sorted(path.name for path in stub_path.parents[1].iterdir()))
        raise MissingDependencyError(
            f"nvidia-pytriton does not support Python {_PYTHON_VERSION}; use one of {versions}"
        )
    library_name = f"python{_PYTHON_VERSION}"
    if not Path(_LIBRARY_DIRECTORY, f"lib{library_name}.so.1.0").exists() and not ctypes.util.find_library(
        library_name
    ):
        raise MissingDependencyError(f"Triton needs Python's shared library; run `sudo apt install lib{library_name}`")
    link_path = server_directory / "backends" / "python" / _STUB_NAME
    with suppress(FileExistsError):
        link_path.symlink_to(os.path.relpath(stub_path, link_path.parent))


def build_environment() -> dict[str, str]:
    """Return environment variables with which the stub finds this interpreter's library and packages."""
    environment = dict(os.environ)
    for name, directory in (("PATH", os.path.dirname(sys.executable)), ("LD_LIBRARY_PATH", _LIBRARY_DIRECTORY)):
        environment[name] = os.pathsep.join(filter(None, [directory, environment.get(name)]))
    return environment


def build_command(server_directory: Path, options: Sequence[str]) -> list[str]:
    """Return the server's command line. `options` come last, so they override the defaults."""
    restriction = f"{_RESTRICTED_APIS}:admin-key={secrets.token_hex()}"
    return [
        str(server_directory / "bin" / "tritonserver"),
        f"--model-repository={REPOSITORY}",
        f"--backend-directory={server_directory / 'backends'}",
        *(f"--{service}-address=127.0.0.1" for service in ("http", "grpc", "metrics")),
        "--allow-grpc=false",
        "--allow-metrics=false",
        f"--http-restricted-api={restriction}",
        f"--grpc-restricted-protocol={restriction}",
        *options,
    ]


def main() -> None:
    try:
        server_directory = find_server_directory()
        check_path_characters(server_directory)
        check_path_characters(REPOSITORY)
        check_model_file()
        install_stub(server_directory)
        command = build_command(server_directory, sys.argv[1:])
        os.execve(command[0], command, build_environment())
    except (EdgePoseError, OSError) as error:
        print(f"serve.py: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
