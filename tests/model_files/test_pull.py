"""`edgepose pull`, against a server on loopback."""

import hashlib
import io
import json
import tarfile
import zipfile

import pytest

from edgepose.model_files.paths import resolve_model_path
from tests.support.exports import make_zip_archive, write_red_heatmap_model


@pytest.fixture
def model(tmp_path):
    return write_red_heatmap_model(tmp_path / "source.onnx").read_bytes()


@pytest.fixture
def list_cached_files(tmp_path):
    return lambda: sorted(path.name for path in (tmp_path / "cache/models").rglob("*"))


def build_tar(name, data=b"", **fields):
    file = io.BytesIO()
    entry = tarfile.TarInfo(name)
    for field, value in {"size": len(data), **fields}.items():
        setattr(entry, field, value)
    with tarfile.open(fileobj=file, mode="w:gz") as archive:
        archive.addfile(entry, io.BytesIO(data))
    return file.getvalue()


@pytest.mark.parametrize("suffix", ["onnx", "zip", "tar.gz"])
def test_pulled_name_resolves_and_hash_is_recorded(cli, downloads, model, suffix):
    data = {"onnx": model, "zip": make_zip_archive({"a/b/m.onnx": model}), "tar.gz": build_tar("./m.onnx", model)}[
        suffix
    ]
    url = downloads.add_file(f"mine.{suffix}", data)
    record = json.loads(cli.succeeds("pull", f"{url}?token=secret", "--json", "-"))
    assert (record["sha256"], record["sha256_checked"]) == (hashlib.sha256(data).hexdigest(), False)
    assert resolve_model_path("mine").read_bytes() == model and "secret" not in str(record)
    cli.succeeds("pull", f"{url}?token=secret")
    assert downloads.range_starts == [0]
    assert "another model was pulled as mine" in cli.refused("pull", url)


def test_archive_with_several_models_is_kept(cli, downloads, model):
    cli.succeeds("pull", downloads.add_file("two.zip", make_zip_archive({"a.onnx": model, "b.onnx": model})))
    assert "a.onnx" in cli.refused("info", "two")


def test_sha256_is_verified(cli, downloads, model, list_cached_files):
    url = downloads.add_file("m.onnx", model)
    digest = hashlib.sha256(model).hexdigest()
    assert f"has the SHA-256 {digest}" in cli.refused("pull", url, "--sha256", "0" * 64) and list_cached_files() == []
    assert "as expected" in cli.succeeds("pull", f"{url}#sha256={digest}")


@pytest.mark.parametrize("changes", [False, True])
def test_interrupted_download_resumes_unless_file_changed(cli, downloads, model, changes):
    url = downloads.add_file("m.onnx", model[::-1] if changes else model)
    downloads.truncate_at = 100
    assert "interrupted at 100 of" in cli.refused("pull", url)
    assert not resolve_model_path("m").exists()
    downloads.add_file("m.onnx", model)
    downloads.truncate_at = None
    downloads.range_starts[:] = []
    cli.succeeds("pull", url)
    assert resolve_model_path("m").read_bytes() == model and downloads.range_starts == [100, 0][: 1 + changes]


def test_non_resumable_download_leaves_no_files(cli, downloads, model, list_cached_files):
    downloads.truncate_at = 100
    downloads.supports_ranges = False
    assert "interrupted" in cli.refused("pull", downloads.add_file("m.onnx", model)) and list_cached_files() == []


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (make_zip_archive({"m.onnx": b"", "../../../out.txt": b"x"}), "points outside its directory"),
        (make_zip_archive({"..\\out.txt": b"x"}), "points outside its directory"),
        (build_tar("../out.txt", b"x"), "points outside its directory"),
        (build_tar("m.onnx", type=tarfile.SYMTYPE, linkname="../out.txt"), "could point outside its directory"),
        (make_zip_archive({"m.onnx": bytes(999)})[:-30], "truncated or damaged archive"),
        (
            make_zip_archive({"m.onnx": b"x"}).replace(zipfile.stringCentralDir, b"????"),
            "truncated or damaged archive",
        ),
        (make_zip_archive({"README": b"x"}), "holds no model"),
        (b"<html>Sign in</html>", "perhaps a web page"),
    ],
    ids=range(8),
)
def test_invalid_file_is_rejected_and_leaves_no_files(cli, downloads, list_cached_files, tmp_path, data, message):
    assert message in cli.refused("pull", downloads.add_file("m.zip", data))
    assert list_cached_files() == [] and not list(tmp_path.rglob("out.txt"))


def test_invalid_names_and_urls(cli, downloads):
    assert "404" in cli.refused("pull", downloads.add_file("m.onnx", b"") + "x")
    assert "rtmpose-m" in cli.refused("pull", "rtmpos")
    assert "cannot be called" in cli.refused("pull", downloads.add_file("m.onnx", b""), "--name", "../m")
    assert "edgepose pull rtmo-s" in cli.refused("info", "rtmo-s")
    assert "Apache-2.0" in cli.succeeds("pull")


@pytest.mark.parametrize("text", ["{}", "[]", "null"])
def test_damaged_record_is_refused_and_the_model_is_kept(cli, downloads, model, tmp_path, text):
    url = downloads.add_file("mine.onnx", model)
    cli.succeeds("pull", url)
    (tmp_path / "cache/models/mine/pulled.json").write_text(text)
    assert "pulled.json" in cli.refused("pull", url)
    assert resolve_model_path("mine").read_bytes() == model
