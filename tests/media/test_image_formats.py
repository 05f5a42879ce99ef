import io
import struct
import zlib
from contextlib import suppress

import cv2
import numpy as np
import pytest
from PIL import Image

from edgepose import InputError, read_image
from edgepose.media.images.reading import decode_image, read_image_size
from edgepose.media.sources.opening import open_source
from tests.support.media import write_tiled_heic

RGB = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)
BGR = RGB[..., ::-1]
ROTATED_EXIF = b"II*\0" + struct.pack("<IHHHIII", 8, 1, 0x0112, 3, 1, 6, 0)
# An orientation, and a resolution whose type is text.
MISTYPED_EXIF = b"II*\0" + struct.pack("<IHHHIIHHI4sI", 8, 2, 0x0112, 3, 1, 6, 0x011A, 2, 4, b"abc\0", 0)


def pack_chunk(chunk_type, data):
    return struct.pack(">I4s", len(data), chunk_type) + data + struct.pack(">I", zlib.crc32(chunk_type + data))


def encode_png(samples, leading_chunks=b"", trailing_chunks=b""):
    height, width, channel_count = samples.shape
    color_type = {1: 0, 2: 4, 3: 2, 4: 6}[channel_count]
    header = struct.pack(">IIBBxxx", width, height, samples.itemsize * 8, color_type)
    rows = b"".join(b"\0" + row.astype(samples.dtype.newbyteorder(">")).tobytes() for row in samples)
    chunks = [pack_chunk(b"IHDR", header), leading_chunks, pack_chunk(b"IDAT", zlib.compress(rows)), trailing_chunks]
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks) + pack_chunk(b"IEND", b"")


def encode_with_pillow(format_name, pixels=RGB, **options):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, format_name, **options)
    return buffer.getvalue()


def decode_bytes(data):
    return decode_image(io.BytesIO(data), "the image")


@pytest.mark.parametrize("color_count", [1, 3])
@pytest.mark.parametrize(("color_scale", "alpha_scale"), [(257, 257), (4, 257), (4, 1023 / 255)])
def test_16_bit_png_alpha_matches_8_bit(color_count, color_scale, alpha_scale):
    pixels = np.dstack([RGB[..., :color_count], RGB[::-1, :, 0]])
    samples = np.rint(pixels * np.array([color_scale] * color_count + [alpha_scale])).astype(np.uint16)
    assert np.array_equal(decode_bytes(encode_png(samples)), decode_bytes(encode_png(pixels)))


@pytest.mark.parametrize("color_count", [1, 3])
def test_16_bit_png_color_key_is_transparent(color_count):
    samples = RGB[..., :color_count].astype(np.uint16) * 256
    samples[:4] = 1001
    frame = decode_bytes(encode_png(samples, pack_chunk(b"tRNS", struct.pack(">H", 1001) * color_count)))
    assert (frame[:4] == 128).all()
    assert (frame[4:] == RGB[4:, :, :color_count][..., ::-1]).all()


def test_12_bit_samples_in_16_bit_jpeg_2000_give_the_original(tmp_path):
    expected = np.tile(BGR, (2, 2, 1))
    cv2.imwrite(
        str(tmp_path / "a.jp2"), expected.astype(np.uint16) * 16, [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000]
    )
    assert np.array_equal(read_image(tmp_path / "a.jp2"), expected)


METADATA_CHUNKS = {
    "large XMP": pack_chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(b" " * (3 << 20))),
    "large comment": pack_chunk(b"zTXt", b"Comment\0\0" + zlib.compress(b" " * (3 << 20))),
    "large ICC profile": pack_chunk(b"iCCP", b"icc\0\0" + zlib.compress(bytes(3 << 20))),
    "malformed EXIF": pack_chunk(b"eXIf", b"not a TIFF header"),
    "short EXIF": pack_chunk(b"eXIf", b"II*\0"),
    "malformed EXIF text": pack_chunk(b"tEXt", b"Raw profile type exif\0\nexif\n4\nnot hex"),
    "short pHYs": pack_chunk(b"pHYs", b"\0"),
    "wrong checksum": pack_chunk(b"tEXt", b"Title\0a")[:-4] + bytes(4),
    "keyword that Pillow uses": pack_chunk(b"tEXt", b"duration\0long"),
}


@pytest.mark.parametrize("chunk_name", METADATA_CHUNKS)
@pytest.mark.parametrize("position", ["leading_chunks", "trailing_chunks"])
@pytest.mark.parametrize("samples", [RGB, RGB.astype(np.uint16) * 4], ids=["8-bit", "16-bit"])
def test_png_with_unusable_metadata_is_read(tmp_path, capfd, chunk_name, position, samples):
    path = tmp_path / "a.png"
    path.write_bytes(encode_png(samples, **{position: METADATA_CHUNKS[chunk_name]}))
    assert np.array_equal(read_image(path), BGR)
    assert read_image_size(path) == BGR.shape[:2]
    assert not capfd.readouterr().err


@pytest.mark.parametrize("position", ["leading_chunks", "trailing_chunks"])
@pytest.mark.parametrize("samples", [RGB, RGB.astype(np.uint16) * 4], ids=["8-bit", "16-bit"])
def test_png_orientation_survives_unusable_metadata(tmp_path, position, samples):
    path = tmp_path / "a.png"
    chunks = METADATA_CHUNKS["large XMP"] + pack_chunk(b"eXIf", MISTYPED_EXIF)
    path.write_bytes(encode_png(samples, **{position: chunks}))
    assert np.array_equal(read_image(path), np.rot90(BGR, -1))
    assert read_image_size(path) == (40, 24)


@pytest.mark.parametrize("samples", [RGB, RGB.astype(np.uint16) * 4], ids=["8-bit", "16-bit"])
def test_truncated_png_is_an_error(samples):
    with pytest.raises(InputError, match="is truncated"):
        decode_bytes(encode_png(samples, METADATA_CHUNKS["large XMP"])[:-200])


@pytest.mark.parametrize("format_name", ["JPEG", "WEBP"])
@pytest.mark.parametrize(("exif", "rotation_count"), [(b"not a TIFF header", 0), (MISTYPED_EXIF, -1)])
def test_malformed_exif_is_tolerated(format_name, exif, rotation_count):
    expected = np.rot90(decode_bytes(encode_with_pillow(format_name)), rotation_count)
    assert np.array_equal(decode_bytes(encode_with_pillow(format_name, exif=b"Exif\0\0" + exif)), expected)


JPEG_OPTIONS = [
    {},
    {"optimize": True, "subsampling": 0},
    {"progressive": True},
    {"restart_marker_blocks": 1},
    {"progressive": True, "restart_marker_rows": 1},
    {"exif": b"Exif\0\0" + ROTATED_EXIF, "comment": b"\xff\xda\0\x08\xff\xd9"},
]


@pytest.mark.parametrize("options", JPEG_OPTIONS)
@pytest.mark.parametrize("suffix", [b"", b"\xff", bytes(3), b"\xff\xd9" + bytes(100), b"\xff\xd9trailer" + bytes(100)])
def test_jpeg_without_end_marker_is_read(options, suffix):
    for top in range(8):  # whether libjpeg needs the marker depends on the state of its bit buffer
        data = encode_with_pillow("JPEG", RGB[top:], **options)
        assert np.array_equal(decode_bytes(data[:-2] + suffix), decode_bytes(data))


@pytest.mark.parametrize("options", JPEG_OPTIONS)
def test_jpeg_truncated_at_any_byte_is_an_error(options):
    data = encode_with_pillow("JPEG", RGB[:17, :17], **options)
    expected = decode_bytes(data)
    for byte_count in range(len(data) - 2):
        with suppress(InputError):
            assert np.array_equal(decode_bytes(data[:byte_count]), expected), f"{byte_count} of {len(data)} bytes"


@pytest.mark.parametrize("options", JPEG_OPTIONS)
def test_jpeg_with_zero_filled_scan_data_is_an_error(options):
    data = encode_with_pillow("JPEG", **options)
    with pytest.raises(InputError, match="is truncated"):
        decode_bytes(data[:-40] + bytes(4096))


def test_jpeg_truncated_inside_a_huffman_code_is_an_error(person_frame):
    """The bits that remain may be the prefix of an end-of-block code."""
    for left in range(300, 500, 8):
        data = encode_with_pillow("JPEG", np.ascontiguousarray(person_frame[200:208, left : left + 8, 0]))
        expected = decode_bytes(data)
        for byte_count in range(data.index(b"\xff\xda"), len(data) - 2):
            with suppress(InputError):
                assert np.array_equal(decode_bytes(data[:byte_count]), expected)


def set_field(data, marker, offset, layout, *values):
    patched = bytearray(data)
    struct.pack_into(layout, patched, data.index(marker) + offset, *values)
    return bytes(patched)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("dimension", [9000, 12000, 16000])
def test_oversized_image_is_rejected_from_its_header(tmp_path, dimension):
    heic = write_tiled_heic(np.zeros((64, 64, 3), np.uint8), tmp_path / "a.heic", 64).read_bytes()
    png_header = pack_chunk(b"IHDR", struct.pack(">IIBBxxx", dimension, dimension, 16, 6))
    webp_canvas = (dimension - 1).to_bytes(3, "little") * 2
    files = {
        "jpeg": set_field(encode_with_pillow("JPEG"), b"\xff\xc0", 5, ">HH", dimension, dimension),
        "png": set_field(encode_png(RGB), b"IHDR", -4, "25s", png_header),
        "bmp": set_field(encode_with_pillow("BMP"), b"BM", 18, "<II", dimension, dimension),
        "gif": set_field(encode_with_pillow("GIF"), b"GIF8", 6, "<HH", dimension, dimension),
        "ppm": f"P6 {dimension} {dimension} 65535 ".encode(),
        "jp2": set_field(encode_with_pillow("JPEG2000"), b"ihdr", 4, ">II", dimension, dimension),
        "lossy webp": set_field(encode_with_pillow("WEBP"), b"VP8 ", 14, "<HH", dimension, dimension),
        "lossless webp": set_field(
            encode_with_pillow("WEBP", lossless=True), b"VP8L", 9, "<I", (dimension - 1) * 0x4001
        ),
        "extended webp": set_field(encode_with_pillow("WEBP", exif=ROTATED_EXIF), b"VP8X", 12, "6s", webp_canvas),
        "heic": set_field(heic, b"ispe", 8, ">II", dimension, dimension),
    }
    for name, data in files.items():
        with pytest.raises(InputError, match=f"{name} .*exceeds the maximum"):
            decode_image(io.BytesIO(data), name)
        (tmp_path / name).write_bytes(data)  # without a suffix, it must still not reach the video decoder
        with pytest.raises(InputError, match=f"{name} .*exceeds the maximum"):
            open_source(tmp_path / name)


def test_gif_frame_that_enlarges_the_canvas_is_rejected_before_allocation(tmp_path, monkeypatch):
    frames = [
        b"!\xf9\4\x08\0\0\0\0," + struct.pack("<4xHHx", dimension, dimension) + b"\2\2\x44\1\0"
        for dimension in (1, 9000)
    ]
    (tmp_path / "a.gif").write_bytes(b"GIF89a" + struct.pack("<HHB8x", 1, 1, 0x80) + b"".join(frames) + b";")
    fill = Image.core.fill
    allocated_sizes = []

    def record_fill(mode, size, *color):
        allocated_sizes.append(size)
        return fill(mode, size, *color)

    monkeypatch.setattr(Image.core, "fill", record_fill)
    with pytest.raises(InputError, match="9000x9000, which exceeds the maximum"):
        list(open_source(tmp_path / "a.gif").iterate_frames())
    assert set(allocated_sizes) <= {(1, 1)}
