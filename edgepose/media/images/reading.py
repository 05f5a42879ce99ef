"""Reading, encoding and listing image files."""

from __future__ import annotations

import importlib
import io
import re
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Generator, Iterator

import cv2
from PIL import Image, UnidentifiedImageError

from edgepose._system.dependencies import wrap_import_errors
from edgepose._system.files import PathLike, as_path, read_bytes
from edgepose.core.arrays import Pixels, Size
from edgepose.core.frames import MAX_FRAME_PIXELS, check_frame_size
from edgepose.errors import InputError, OutputError, get_first_line
from edgepose.media.images.headers import HEADER_BYTES, HEIF_HEADER_BYTES, HEIF_SIGNATURE, GifImage, check_header_size
from edgepose.media.images.jpeg import complete_jpeg, is_zero_filled
from edgepose.media.images.pixels import (
    DECODE_ERRORS,
    TRANSPOSED_ORIENTATIONS,
    apply_orientation,
    convert_samples_to_image,
    convert_to_bgr,
    decode_samples,
    get_orientation,
)
from edgepose.media.images.png import PNG_SIGNATURE, PngImage, strip_png_metadata
from edgepose.media.images.tiff import TIFF_SIGNATURES, iterate_tiff_pages

IMAGE_SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".gif", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm",
    ".pbm", ".pnm", ".jp2", ".avif", ".heic", ".heif", ".hif",
)  # fmt: skip
_FORMATS = ("JPEG", "BMP", "WEBP", "PPM", "JPEG2000", "AVIF", "HEIF")  # PNG, GIF and TIFF have their own readers
_OTHER_SIGNATURES = re.compile(rb"\xff\xd8|\x89PNG|GIF8|RIFF.{4}WEBP|BM.{4}\0{4}|P[1-6]\s|.{16}ftypjp2 ", re.DOTALL)
_JPEG_READ_BYTES = 1 << 18  # fewer reads and decoder restarts than Pillow's 64 KiB
_JPEG_2000_CODESTREAM = b"\xff\x4f\xff\x51"  # the SOC and SIZ markers
_JPEG_2000_DEPTH_OFFSET = 42  # of the first component's Ssiz field, which is its bit depth minus 1
_WRITABLE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm")


def read_image(path: PathLike) -> Pixels:
    """Read a file as an upright uint8 (height, width, 3) BGR array, whatever its depth, channels and EXIF orientation.

    For an animation or a multi-page TIFF, return the first frame; `PoseEstimator.stream` reads all frames.
    A file that is missing, damaged or above the size limit raises `InputError`.

    Examples:
        >>> from edgepose import read_image
        >>> read_image("photo.jpg").shape
        (512, 480, 3)
    """
    with closing(read_frames(as_path(path))) as frames:
        return next(frames)[0]


def decode_image(file: BinaryIO, name: object) -> Pixels:
    with closing(_decode_frames(file, name)) as frames:
        return next(frames)[0]


def read_frames(path: Path, enough_side: int | None = None) -> Generator[tuple[Pixels, float], None, None]:
    """Yield each BGR frame of `path` and its duration in seconds, which is 0 if the file declares none.

    A JPEG is decoded at 1/2, 1/4 or 1/8 scale if its long side remains at least `enough_side` pixels.
    """
    with _open_file(path) as file:
        yield from _decode_frames(file, path, enough_side)


def count_frames(path: Path) -> int:
    with _open_file(path) as file, _translate_errors(path):
        if _is_tiff(file):
            return sum(1 for _ in iterate_tiff_pages(file, path))
        return len(_list_frame_indices(_open_image(file, path)))


def read_image_size(path: Path) -> Size:
    """Return the (height, width) of `read_image(path)`, without decoding the pixels."""
    with _open_file(path) as file, _translate_errors(path):
        if _is_tiff(file):
            return next(iterate_tiff_pages(file, path)).get_size()
        image = _open_image(file, path)
        if isinstance(image, PngImage):
            image.parse_trailing_metadata(file)
        return image.size if get_orientation(image) in TRANSPOSED_ORIENTATIONS else (image.height, image.width)


def is_image(path: Path) -> bool:
    """Return whether `path` has an image signature. Motion JPEG has one too, so it is excluded by suffix."""
    header = read_bytes(path, count=24)
    has_signature = (
        header.startswith(TIFF_SIGNATURES) or HEIF_SIGNATURE.match(header) or _OTHER_SIGNATURES.match(header)
    )
    return bool(has_signature) and path.suffix.lower() not in (".mjpeg", ".mjpg")


def _open_file(path: Path) -> BinaryIO:
    with suppress(OSError, ValueError):
        if path.stat().st_size:
            return path.open("rb")
    read_bytes(path, count=1)  # raises the error that names the cause
    return path.open("rb")


def _read_from_start(file: BinaryIO, byte_count: int = -1) -> bytes:
    file.seek(0)
    return file.read(byte_count)


def _is_tiff(file: BinaryIO) -> bool:
    return _read_from_start(file, 4) in TIFF_SIGNATURES


def _decode_frames(
    file: BinaryIO, name: object, min_long_side: int | None = None
) -> Generator[tuple[Pixels, float], None, None]:
    with _translate_errors(name):
        if _is_tiff(file):
            for page in iterate_tiff_pages(file, name):
                yield convert_to_bgr(page.decode_image()), 0.0
            return
        image = _open_image(file, name, min_long_side)
        for index in _list_frame_indices(image):
            if index != image.tell():
                image.seek(index)
                check_frame_size(image.height, image.width, name)
            pixels = convert_to_bgr(_decode_frame(file, image, name, min_long_side))
            yield pixels, float(image.info.get("duration") or 0) / 1000


def _list_frame_indices(image: Any) -> list[int]:
    """List the frames, without the previews, depth maps and gain maps that cameras store with the main image."""
    frame_count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
    if image.format == "HEIF":  # it opens at its primary image
        return sorted(range(frame_count), key=lambda index: index != image.tell())
    return list(range(int(frame_count > 1 and bool(image.info.get("default_image"))), frame_count))


@contextmanager
def _translate_errors(name: object) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError as error:
        raise InputError(f"{name} exceeds the maximum of {MAX_FRAME_PIXELS:,} pixels; downscale it first") from error
    except UnidentifiedImageError as error:
        raise InputError(f"{name} is not an image, or is truncated; use JPEG, PNG, HEIF, WebP or TIFF") from error
    except (*DECODE_ERRORS, OverflowError) as error:
        raise InputError(f"{name} is truncated or damaged ({get_first_line(error)}); copy it again") from error


def _open_image(file: BinaryIO, name: object, min_long_side: int | None = None) -> Image.Image:
    """Parse the header and check the size. OpenCV would fill a truncated JPEG with grey and print a warning."""
    header = _read_from_start(file, HEADER_BYTES)
    Image.init()
    if HEIF_SIGNATURE.match(header):
        header = _read_from_start(file, HEIF_HEADER_BYTES)
        _register_heif()
    check_header_size(header, name)
    file.seek(0)
    image: Image.Image
    if header.startswith(PNG_SIGNATURE):
        image = PngImage(file)
    elif header.startswith(b"GIF8"):
        image = GifImage(file, name)
    else:
        image = Image.open(file, formats=[format_name for format_name in _FORMATS if format_name in Image.OPEN])
    check_frame_size(image.height, image.width, name)
    if min_long_side:
        image.draft(None, tuple(max(1, dimension * min_long_side // max(image.size)) for dimension in image.size))  # type: ignore[arg-type]
    return image


def _register_heif() -> None:
    with wrap_import_errors():
        if "AVIF" not in Image.OPEN:  # the last Pillow for Python 3.8
            importlib.import_module("pillow_avif")
        if "HEIF" not in Image.OPEN:
            importlib.import_module("pi_heif").register_heif_opener()


def _decode_frame(file: BinaryIO, image: Image.Image, name: object, min_long_side: int | None) -> Image.Image:
    """Decode the current frame of `image`, which was opened from `file`, and return it upright."""
    is_high_depth_color = _is_high_depth_color(file, image)
    if image.format in ("JPEG", "MPO") and (not _try_load(image) or is_zero_filled(file)):
        image = _open_image(io.BytesIO(complete_jpeg(_read_from_start(file))), name, min_long_side)
    image.load()
    orientation = get_orientation(image)
    if is_high_depth_color:
        samples = decode_samples(strip_png_metadata(file) if image.format == "PNG" else _read_from_start(file))
        if samples is not None:  # OpenCV lacks some JPEG 2000 layouts, which Pillow scales by their declared depth
            image = convert_samples_to_image(samples)
    return apply_orientation(image, orientation)


def _try_load(image: Any) -> bool:
    image.decodermaxblock = _JPEG_READ_BYTES
    try:
        image.load()
    except OSError:
        return False
    return True


def _is_high_depth_color(file: BinaryIO, image: Any) -> bool:
    """Return whether Pillow would keep only each sample's high byte, which is black if the camera gave 10 bits."""
    if image.mode not in ("RGB", "RGBA"):
        return False
    if image.format == "JPEG2000":
        data = _read_from_start(file)
        codestream_offset = data.index(_JPEG_2000_CODESTREAM, max(data.find(b"jp2c" + _JPEG_2000_CODESTREAM), 0))
        return data[codestream_offset + _JPEG_2000_DEPTH_OFFSET] & 0x7F >= 8
    layout = str(image.tile[0][3]) if image.format in ("PNG", "PPM") and image.tile else ""
    return (";16" in layout or "65535" in layout) and getattr(image, "n_frames", 1) == 1


def can_write_image(path: Path) -> bool:
    return path.suffix.lower() in _WRITABLE_SUFFIXES


def encode_image(frame: Pixels, path: Path) -> bytes:
    """Encode the BGR `frame` in the format that the suffix of `path` names."""
    succeeded, encoded = cv2.imencode(path.suffix.lower(), frame)
    if not succeeded:
        raise OutputError(f"cannot encode {path}; use .png or .jpg")
    return encoded.tobytes()


def list_directory(directory: Path) -> tuple[list[Path], list[Path]]:
    """Return the images and the other files in `directory`, in natural order (frame9, frame10). Skip hidden files."""
    try:
        files = [path for path in directory.iterdir() if not path.name.startswith(".") and not path.is_dir()]
    except OSError as error:
        raise InputError(f"cannot read {directory}: {error.strerror}; check the path") from error
    files.sort(key=lambda path: (re.sub(r"\d+", lambda match: match[0].zfill(24), path.name), path.name))
    images = {path: None for path in files if path.suffix.lower() in IMAGE_SUFFIXES}
    return list(images), [path for path in files if path not in images]
