import subprocess

import cv2
import numpy as np
import pytest
from PIL import Image

from edgepose import read_image
from edgepose.media.sources.opening import open_source
from tests.support.media import require_program, write_tiled_heic


def measure_mean_difference(first_image, second_image):
    return cv2.absdiff(first_image, second_image).mean()


def test_a_tiled_heic_is_read_completely(tmp_path, person_frame):
    image = cv2.resize(person_frame, (500, 250))
    assert measure_mean_difference(read_image(write_tiled_heic(image, tmp_path / "a.heic", 128)), image) < 6


def test_an_avif_is_read(tmp_path, person_frame):
    image = cv2.resize(person_frame, (128, 64))
    cv2.imwrite(str(tmp_path / "a.png"), image)
    subprocess.run(
        [require_program("heif-enc"), "-A", "-q", "90", tmp_path / "a.png", "-o", tmp_path / "a.avif"], check=True
    )
    assert measure_mean_difference(read_image(tmp_path / "a.avif"), image) < 5


def test_directory_files_are_read_or_reported_as_skipped(tmp_path, person_frame, caplog):
    image = person_frame[:64, :64]
    write_tiled_heic(image, tmp_path / "a.heic", 64)
    for name in ("b.gif", "c.jpe"):
        Image.fromarray(image).save(tmp_path / name)
    (tmp_path / "d.cr2").write_text("raw")
    assert [frame.source[-5:] for frame in open_source(tmp_path).iterate_frames()] == [".heic", "b.gif", "c.jpe"]
    assert "skipped 1 file" in caplog.text and "d.cr2" in caplog.text


@pytest.mark.parametrize("name", ["grey.png", "colour.png", "grey.tif", "colour.tif"])
@pytest.mark.parametrize("bit_depth", [10, 12, 14, 16])
def test_high_bit_depth_samples_convert_to_the_original(tmp_path, person_frame, name, bit_depth):
    original = person_frame[::4, ::4, 1:2] if "grey" in name else person_frame[::4, ::4]
    cv2.imwrite(str(tmp_path / name), original.astype(np.uint16) << (bit_depth - 8))
    assert (read_image(tmp_path / name) == original).all()


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize(("white", "hot_value"), [(1, 1.02), (1, 900), (1, np.nan), (255, 256)])
def test_a_hot_pixel_does_not_darken_a_float_image(tmp_path, person_frame, channel_count, white, hot_value):
    original = person_frame[::4, ::4, :channel_count]
    samples = original.astype(np.float32) * np.float32(white / 255)
    samples[0, 0] = hot_value
    cv2.imwrite(str(tmp_path / "a.tif"), samples, [cv2.IMWRITE_TIFF_COMPRESSION, 1])
    assert (read_image(tmp_path / "a.tif") == original)[1:].all()


@pytest.mark.parametrize("suffix", ["webp", "png", "gif", "tif"])
def test_every_frame_and_page_is_read(tmp_path, suffix):
    first_image, *other_images = (Image.new("RGB", (32, 24), (level,) * 3) for level in (40, 120, 200))
    first_image.save(tmp_path / f"a.{suffix}", save_all=True, append_images=other_images, duration=200, lossless=True)
    frames = list(open_source(tmp_path / f"a.{suffix}").iterate_frames())
    assert [frame.image[0, 0, 0] for frame in frames] == [40, 120, 200]
    assert frames[2].time == pytest.approx(2 / 30 if suffix == "tif" else 0.4)


def test_transparent_pixels_become_grey_unless_alpha_is_constant(tmp_path):
    pixels = np.zeros((8, 8, 4), np.uint8)
    cv2.imwrite(str(tmp_path / "even.png"), pixels)
    pixels[:4, :, 3] = 255
    cv2.imwrite(str(tmp_path / "cut-out.png"), pixels)
    assert not read_image(tmp_path / "even.png").any()
    assert read_image(tmp_path / "cut-out.png")[:, 0, 0].tolist() == [0] * 4 + [128] * 4
