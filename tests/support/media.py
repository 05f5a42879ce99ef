"""Creating and inspecting videos with the ffmpeg executable, which is independent of our reader and writer."""

import json
import os
import shutil
import struct
import subprocess
import threading

import cv2
import pytest

from edgepose.media.colors import BgrConverter
from edgepose.media.sinks import writers
from edgepose.media.sources.opening import open_source

PATTERN = "-f lavfi -i testsrc2=size=160x96:rate=10:duration=4"
H264 = "-c:v libx264 -preset veryfast -pix_fmt yuv420p"
# 20 frames at 30 fps, then 10 at 5 fps
VARIABLE_RATE = (
    "-f lavfi -i testsrc2=size=160x96:rate=30:duration=1 -vf settb=1/3000,setpts=if(lt(N\\,20)\\,N*100\\,N*600-10000) "
    "-fps_mode passthrough -enc_time_base 1/3000"
)
VARIABLE_TIMES = [n / 30 for n in range(20)] + [2 / 3 + n / 5 for n in range(10)]


def require_program(name):
    return os.environ.get(f"EDGEPOSE_{name.upper()}") or shutil.which(name) or pytest.skip(f"needs {name}")


def run_ffmpeg(options, path):
    subprocess.run([require_program("ffmpeg"), "-v", "error", "-y", *options.split(), path], check=True)
    return path


def probe_video(path):
    """Return the streams of `path` keyed by codec type, and the sorted times of its video frames in seconds."""
    command = [require_program("ffprobe"), "-v", "error", "-of", "json", "-show_streams", "-show_packets", path]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    times = [
        float(packet.get("pts_time", packet.get("dts_time")))
        for packet in report["packets"]
        if packet["codec_type"] == "video"
    ]
    return {stream["codec_type"]: stream for stream in report["streams"]}, sorted(times)


def read_frames(source):
    return list(open_source(source).iterate_frames())


def save_video(input_path, output_path):
    """Decode `input_path` and write its frames as `--save` does."""
    source = open_source(input_path)
    with writers.open_video_sink(output_path, source) as write:
        for frame in source.iterate_frames():
            write(frame.image, frame.source, frame.time)
    return output_path


def concatenate_files(paths, output_path):
    output_path.write_bytes(b"".join(path.read_bytes() for path in paths))
    return output_path


def write_tiled_heic(image, path, tile_size):
    """Write `image` as phones do: a grid item over hidden HEVC tiles of `tile_size` pixels (ISO/IEC 23008-12)."""

    def pack_box(box_type, *parts, version=None, flags=0):
        body = (b"" if version is None else struct.pack(">I", version << 24 | flags)) + b"".join(parts)
        return struct.pack(">I4s", 8 + len(body), box_type) + body

    def extract_box(data, box_type):
        start = data.index(box_type) - 4
        return data[start : start + int.from_bytes(data[start : start + 4], "big")]

    height, width = image.shape[:2]
    padded = cv2.copyMakeBorder(image, 0, -height % tile_size, 0, -width % tile_size, cv2.BORDER_REPLICATE)
    row_count = padded.shape[0] // tile_size
    column_count = padded.shape[1] // tile_size
    tiles = padded.reshape(row_count, tile_size, column_count, tile_size, 3).swapaxes(1, 2)
    raw_path = path.with_name(".tiles.bgr")
    video_path = path.with_name(".tiles.mp4")
    raw_path.write_bytes(tiles.tobytes())
    x265 = "-c:v libx265 -preset ultrafast -x265-params keyint=1:qp=12:log-level=none:info=0 -pix_fmt yuv420p"
    run_ffmpeg(
        f"-f rawvideo -pix_fmt bgr24 -s {tile_size}x{tile_size} -i {raw_path} {x265} -colorspace bt470bg", video_path
    )
    data = video_path.read_bytes()
    tile_count = row_count * column_count
    sizes = (
        struct.unpack(f">{tile_count}I", extract_box(data, b"stsz")[20:])
        if tile_count > 1
        else [len(extract_box(data, b"mdat")) - 8]
    )
    grid = struct.pack(">4B2H", 0, 0, row_count - 1, column_count - 1, width, height)
    lengths = [len(grid), *sizes]
    tile_ids = range(2, tile_count + 2)

    def build_header(start):
        locations = [
            struct.pack(">3H2I", index + 1, 0, 1, start + sum(lengths[:index]), size)
            for index, size in enumerate(lengths)
        ]
        items = [pack_box(b"infe", struct.pack(">2H5s", 1, 0, b"grid"), version=2)]
        items += [pack_box(b"infe", struct.pack(">2H5s", index, 0, b"hvc1"), version=2, flags=1) for index in tile_ids]
        extents = [
            pack_box(b"ispe", struct.pack(">2I", *size), version=0)
            for size in ((width, height), (tile_size, tile_size))
        ]
        colours = pack_box(b"colr", b"nclx", struct.pack(">3HB", 1, 13, 6, 0))
        associations = [
            struct.pack(">H3B", 1, 2, 1, 4),
            *(struct.pack(">H4B", index, 3, 0x83, 2, 4) for index in tile_ids),
        ]
        properties = pack_box(b"ipco", *extents, extract_box(data, b"hvcC"), colours)
        return pack_box(b"ftyp", b"heic", bytes(4), b"mif1heic") + pack_box(
            b"meta",
            pack_box(b"hdlr", bytes(4), b"pict", bytes(13), version=0),
            pack_box(b"pitm", struct.pack(">H", 1), version=0),
            pack_box(b"iloc", struct.pack(">2H", 0x4400, tile_count + 1), *locations, version=0),
            pack_box(b"iinf", struct.pack(">H", tile_count + 1), *items, version=0),
            pack_box(
                b"iref", pack_box(b"dimg", struct.pack(f">{tile_count + 2}H", 1, tile_count, *tile_ids)), version=0
            ),
            pack_box(
                b"iprp", properties, pack_box(b"ipma", struct.pack(">I", tile_count + 1), *associations, version=0)
            ),
            version=0,
        )

    path.write_bytes(build_header(len(build_header(0)) + 8) + pack_box(b"mdat", grid, extract_box(data, b"mdat")[8:]))
    return path


def record_conversions(monkeypatch):
    """Return a list that gets the calling thread of each conversion of a decoded frame to BGR."""
    threads = []
    convert_frame = BgrConverter.convert_frame

    def record_conversion(*arguments):
        threads.append(threading.current_thread())
        return convert_frame(*arguments)

    monkeypatch.setattr(BgrConverter, "convert_frame", record_conversion)
    return threads
