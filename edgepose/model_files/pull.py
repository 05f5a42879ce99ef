"""Download a model, by name or URL, into its own directory."""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import re
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, Callable, Iterator
from urllib.parse import unquote, urldefrag, urlsplit

from edgepose._system.files import read_bytes, read_json
from edgepose._system.redaction import redact_secrets
from edgepose.errors import InputError, ModelError
from edgepose.model_files.archives import extract_archive, is_archive
from edgepose.model_files.download import Download
from edgepose.model_files.onnx_file import OnnxNetwork
from edgepose.model_files.paths import NAMED_MODELS, SUFFIXES, ModelKind, find_models, get_kind_by_content
from edgepose.model_files.zoo import ZOO, get_pulled_model_directory

_RECORD_FILE = "pulled.json"
_REQUIRED_RECORD_KEYS = {"name", "folder", "url_sha256", "sha256", "sha256_checked"}
_SUFFIX_PATTERN = re.compile(r"(\.(onnx|zip|tar|gz|tgz|bz2|xz|pt|pth|pt2|ckpt))+$", re.IGNORECASE)


def pull_model(
    name_or_url: str, name: str | None, sha256: str | None, announce: Callable[[str], None]
) -> dict[str, Any]:
    """Download `name_or_url` unless it is present, and return its record. The directory appears atomically."""
    zoo_model = ZOO.get(name_or_url)
    url, fragment = _parse_url(zoo_model.url if zoo_model else name_or_url)
    name = _validate_name(name or (name_or_url if zoo_model else _derive_model_name(url)))
    published_sha256 = fragment[len("sha256=") :] if fragment.startswith("sha256=") else zoo_model and zoo_model.sha256
    expected_sha256 = (sha256 or published_sha256 or "").lower()
    if not re.fullmatch("([0-9a-f]{64})?", expected_sha256):
        raise InputError(f"{expected_sha256!r} is not a SHA-256; give its 64 hexadecimal digits")
    directory = get_pulled_model_directory(name)
    licence = zoo_model.licence if zoo_model else "unknown; ask whoever publishes it"
    url_sha256 = _hash_url(url)

    with _lock_directory(directory.parent):
        if directory.exists():
            record = _read_record(directory)
            if record["url_sha256"] != url_sha256 or expected_sha256 not in ("", record["sha256"]):
                raise InputError(f"another model was pulled as {name}; choose a `name`, or delete {directory}")
            announce(f"{name} was pulled already")
            return record
        size = f", about {zoo_model.megabytes} MB" if zoo_model else ""
        announce(f"{name}{size}, from {_strip_secrets(url)}\nlicence: {licence}")
        urls = [url, *(zoo_model.mirror_urls if zoo_model else [])]
        downloads = [
            Download(source, directory.parent / f".{_hash_url(source)[:32]}.part", announce) for source in urls
        ]
        is_pinned = zoo_model is not None and not sha256
        download, digest = _download_first_valid(downloads, expected_sha256, is_pinned, announce)
        try:
            record = {
                "name": name, "folder": str(directory), "url": _strip_secrets(download.url), "url_sha256": url_sha256,
                "licence": licence, "bytes": download.path.stat().st_size,
                "sha256": digest, "sha256_checked": bool(expected_sha256),
            }  # fmt: skip
            _install_model(download.path, directory, record)
        finally:
            for download in downloads:
                download.discard()
    return record


def _read_record(directory: Path) -> dict[str, Any]:
    path = directory / _RECORD_FILE
    record = read_json(path)
    if not (isinstance(record, dict) and record.keys() >= _REQUIRED_RECORD_KEYS):
        raise InputError(f"{path} does not describe a pulled model; choose a `name`, or delete {directory}")
    return record


def _download_first_valid(
    downloads: list[Download], expected_sha256: str, is_pinned: bool, announce: Callable[[str], None]
) -> tuple[Download, str]:
    """Run `downloads` in order, and return the first that completes with `expected_sha256` (if any), and its hash."""
    failures: list[str] = []
    has_mismatch = False
    for download in downloads:
        source = _strip_secrets(download.url)
        if failures:
            announce(f"{failures[-1]}\ntrying the mirror {source}")
        try:
            download.run()
        except InputError as error:
            failures.append(str(error))
            continue
        digest = _hash_file(download.path)
        if expected_sha256 in ("", digest):
            return download, digest
        download.discard()
        has_mismatch = True
        failures.append(f"{source} has the SHA-256 {digest}, not {expected_sha256}; nothing was kept")
    message = ". The mirror failed too: ".join(failures)
    if has_mismatch and is_pinned:
        message += ". The expected hash is the one that third parties publish; to accept another, pass it as `sha256`"
    raise ModelError(message) if has_mismatch else InputError(message)


def _strip_secrets(url: str) -> str:
    return redact_secrets(url).partition("?")[0]


def _hash_url(url: str) -> str:
    """Return an identifier for `url`, which may hold a token and so is never stored."""
    return hashlib.sha256(url.encode()).hexdigest()


def _parse_url(url: str) -> tuple[str, str]:
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname:
            if parts.username is not None:
                raise InputError("pull cannot log in; download the file yourself, and give its path as `model`")
            return urldefrag(url)
    raise InputError(f"no model is named {redact_secrets(url)!r}; give an http(s) address, or one of {', '.join(ZOO)}")


def _derive_model_name(url: str) -> str:
    return re.sub(r"[^\w.-]+", "-", _SUFFIX_PATTERN.sub("", PurePosixPath(unquote(urlsplit(url).path)).name))


def _validate_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,150}", name) or name in NAMED_MODELS:
        raise InputError(f"a pulled model cannot be called {name!r}; choose a `name` of letters, digits and hyphens")
    return name


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Lock `directory` exclusively, so that concurrent pulls never write the same partial file."""
    directory.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _hash_file(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for block in iter(lambda: file.read(1 << 20), b""):
            digest.update(block)
    return digest.hexdigest()


def _install_model(download: Path, directory: Path, record: dict[str, Any]) -> None:
    source = record["url"]
    with tempfile.TemporaryDirectory(prefix=".", dir=directory.parent) as temporary_directory:
        staging_directory = Path(temporary_directory) / directory.name
        staging_directory.mkdir()
        if is_archive(download):
            extract_archive(download, staging_directory, source)
        else:
            kind = get_kind_by_content(download) if record["bytes"] else None
            if kind is None:
                raise ModelError(
                    f"{source} is not a model or an archive, perhaps a web page; give the file's own address"
                )
            download.replace(staging_directory / f"{directory.name}{SUFFIXES[kind][0]}")
        for model in find_models(staging_directory, source):
            if not model.is_file():
                raise ModelError(f"{source} lacks {model.name}, which its deploy.json names; nothing was kept")
            if get_kind_by_content(model) is ModelKind.ONNX:
                OnnxNetwork.parse(read_bytes(model), source)  # detects truncation if the server gave no size
        (staging_directory / _RECORD_FILE).write_text(json.dumps(record, indent=1))
        staging_directory.rename(directory)
