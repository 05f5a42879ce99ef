import io
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from edgepose import InputError, read_image
from edgepose.media.images.reading import read_image_size
from edgepose.media.sources.opening import open_source
from tests.support.tiff import write_tiff

RGB = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)
ALPHA = np.repeat(np.uint8([0, 255]), 12)[:, None, None].repeat(40, axis=1)


def scale_samples(pixels, dtype):
    return (pixels * {"u1": 1.0, "u2": 16.0, "f4": 1 / 255, "f8": 1 / 255}[dtype]).astype(dtype)


def read_pages(path):
    return [frame.image for frame in open_source(path).iterate_frames()]


@pytest.mark.parametrize(("dtype", "predictor"), [("u1", 2), ("u2", 1), ("u2", 2), ("f4", 1), ("f8", 1)])
@pytest.mark.parametrize("channel_count", [1, 2, 3, 4])
@pytest.mark.parametrize(("is_planar", "byte_order"), [(False, "<"), (False, ">"), (True, "<")])
def test_all_pages_and_alpha_are_read_in_any_layout(tmp_path, dtype, predictor, channel_count, is_planar, byte_order):
    colors = [np.roll(RGB, shift, axis=1)[..., : 3 if channel_count > 2 else 1] for shift in range(3)]
    has_alpha = channel_count in (2, 4)
    pages = [scale_samples(np.dstack([color, ALPHA]) if has_alpha else color, dtype) for color in colors]
    path = write_tiff(tmp_path / "a.tif", pages, is_planar=is_planar, byte_order=byte_order, predictor=predictor)
    expected = np.array(colors)[..., ::-1]
    if has_alpha:
        expected[:, :12] = 128
    assert np.array_equal(read_pages(path), np.broadcast_to(expected, (3, *RGB.shape)))


def test_pages_may_differ_in_sample_type(tmp_path):
    path = write_tiff(tmp_path / "a.tif", [scale_samples(RGB, dtype) for dtype in ("u1", "f4", "u2")])
    assert np.array_equal(read_pages(path), [RGB[..., ::-1]] * 3)


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
@pytest.mark.parametrize("page_count", [1, 2])
def test_orientation_is_applied_once(tmp_path, dtype, page_count):
    path = write_tiff(tmp_path / "a.tif", [scale_samples(RGB, dtype)] * page_count, extra_tags={274: [6]})
    assert np.array_equal(read_image(path), np.rot90(RGB[..., ::-1], -1))
    assert read_image_size(path) == (40, 24)


def test_16_bit_white_is_zero_is_inverted(tmp_path):
    path = write_tiff(tmp_path / "a.tif", [scale_samples(RGB[..., :1], "u2")], extra_tags={262: [0]})
    assert (read_image(path) == 255 - RGB[..., :1]).all()


def test_16_bit_premultiplied_alpha_matches_8_bit(tmp_path):
    pixels = np.dstack([RGB // 2, ALPHA // 2 + 128])
    paths = [
        write_tiff(tmp_path / f"{dtype}.tif", [pixels.astype(dtype) * scale], extra_tags={338: [1]})
        for dtype, scale in [("u1", np.uint8(1)), ("u2", np.uint16(257))]
    ]
    assert np.array_equal(*map(read_image, paths))


@pytest.mark.parametrize(("mode", "compression"), [("YCbCr", "jpeg"), ("P", "raw"), ("1", "group4"), ("CMYK", "raw")])
def test_8_bit_pages_match_pillow(tmp_path, mode, compression):
    pages = [Image.fromarray(RGB).convert(mode) for _ in range(2)]
    pages[0].save(tmp_path / "a.tif", save_all=True, append_images=pages[1:], compression=compression)
    with Image.open(tmp_path / "a.tif") as image:
        expected = np.asarray(image.convert("RGB"))[..., ::-1]
    assert np.array_equal(read_pages(tmp_path / "a.tif"), [expected] * 2)


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
def test_truncated_tiff_is_an_error(tmp_path, dtype):
    path = write_tiff(tmp_path / "a.tif", [scale_samples(RGB, dtype)] * 3)
    data = path.read_bytes()
    for byte_count in (6, len(data) // 2, len(data) - 100):
        path.write_bytes(data[:byte_count])
        with pytest.raises(InputError, match="is truncated"):
            read_pages(path)


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
def test_bytes_read_and_decoded_are_linear_in_page_count(tmp_path, monkeypatch, dtype):
    byte_counts = []
    imdecode = cv2.imdecode

    class CountingReader(io.BufferedReader):
        def read(self, *arguments):
            data = super().read(*arguments)
            byte_counts.append(len(data))
            return data

    def count_decoded_bytes(buffer, flags):
        byte_counts.append(len(buffer))
        return imdecode(buffer, flags)

    paths = {count: write_tiff(tmp_path / f"{count}.tif", [scale_samples(RGB, dtype)] * count) for count in (5, 50)}
    monkeypatch.setattr(Path, "open", lambda path, *_, **__: CountingReader(io.FileIO(path)))
    monkeypatch.setattr(cv2, "imdecode", count_decoded_bytes)
    totals = []
    for page_count, path in paths.items():
        byte_counts.clear()
        assert len(read_pages(path)) == page_count
        totals.append(sum(byte_counts))
    assert 0 < totals[1] <= 11 * totals[0]


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4", "f8"])
@pytest.mark.parametrize("tags", [{256: [9000], 257: [9000]}, {256: [20000]}, {322: [16384], 323: [16384]}])
def test_oversized_page_or_tile_is_rejected_from_its_header(tmp_path, dtype, tags):
    path = write_tiff(tmp_path / "a.tif", [scale_samples(RGB, dtype)], extra_tags=tags)  # decoding it would fail
    for read in (read_image, read_image_size, open_source):
        with pytest.raises(InputError, match="exceeds the maximum"):
            read(path)
