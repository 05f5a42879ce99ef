import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest

from edgepose import InputError
from edgepose.core.yuv import YuvFrame
from edgepose.media.ffmpeg import av
from tests.support.media import H264, VARIABLE_RATE, concatenate_files, read_frames, run_ffmpeg

FRAME_COUNT = 60
NOISY_PATTERN = "-f lavfi -i testsrc2=size=160x96:rate=10:duration=6,noise=alls=20:allf=t"
H265 = "-c:v libx265 -preset ultrafast -x265-params log-level=none:keyint=10"


def zero_packets(path, first_index, last_index):
    """Overwrite `path` from the middle of one video packet to the middle of another."""
    with av.open(str(path)) as container:
        offsets = [packet.pos + packet.size // 2 for packet in container.demux(video=0) if packet.size]
    data = bytearray(path.read_bytes())
    data[offsets[first_index] : offsets[last_index]] = bytes(offsets[last_index] - offsets[first_index])
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        ("mp4", f"{H264} -g 10"),
        ("mp4", H265),
        ("mov", "-c:v mjpeg"),
        ("mkv", f"{H264} -g 10"),
        ("mkv", "-c:v mjpeg"),
        ("webm", "-c:v libvpx -deadline realtime -g 10"),
        ("ts", f"{H264} -g 10"),
        ("avi", "-c:v mjpeg"),
        ("avi", "-c:v mpeg4 -g 10"),
    ],
)
def test_decoding_continues_past_damage_and_counts_the_gap(tmp_path, caplog, suffix, options):
    path = run_ffmpeg(f"{NOISY_PATTERN} {options}", tmp_path / f"a.{suffix}")
    intact_frames = read_frames(path)
    assert intact_frames[-1].dropped == 0 and not caplog.text
    zero_packets(path, 22, 26)
    frames = read_frames(path)
    assert 0 < frames[-1].dropped == FRAME_COUNT - len(frames) <= 10
    assert [frame.time for frame in frames] == pytest.approx([frame.index / 10 for frame in frames], abs=0.002)
    np.testing.assert_array_equal(frames[-1].image, intact_frames[-1].image)
    assert isinstance(frames[-1].pixels, YuvFrame) == isinstance(intact_frames[-1].pixels, YuvFrame)
    (record,) = caplog.records
    assert record.levelname == "WARNING" and f"{frames[-1].dropped} frame(s) are lost" in record.message


@pytest.mark.parametrize("name", ["hole30.mp4", "hole47.mkv"])
def test_every_frame_that_ffmpeg_recovers_is_read(data, name):
    frames = read_frames(data / "inputs/media" / name)
    assert (len(frames), frames[-1].dropped, frames[-1].index) == (51, 9, 59)


@pytest.mark.parametrize(("first_index", "last_index"), [(0, 3), (56, 58)])
def test_damage_at_either_end_is_counted(tmp_path, first_index, last_index):
    path = run_ffmpeg(f"{NOISY_PATTERN} {H264} -g 1", tmp_path / "a.mp4")
    zero_packets(path, first_index, last_index)
    frames = read_frames(path)
    assert frames[-1].index == FRAME_COUNT - 1 and frames[-1].dropped == last_index - first_index


def test_a_gap_skipped_by_the_demuxer_is_counted(tmp_path):
    path = run_ffmpeg(f"{NOISY_PATTERN} {H264} -g 10 -bf 0", tmp_path / "a.mkv")
    cluster_id = bytes.fromhex("1f43b675")
    header, *clusters = path.read_bytes().split(cluster_id)
    path.write_bytes(cluster_id.join([header, *clusters[:2]]) + bytes(4) + cluster_id.join(clusters[2:]))
    frames = read_frames(path)
    assert 0 < frames[-1].dropped == FRAME_COUNT - len(frames)


def test_a_fragment_header_that_ends_demuxing_is_an_error(tmp_path):
    path = run_ffmpeg(f"{NOISY_PATTERN} {H264} -g 10 -movflags frag_keyframe+empty_moov", tmp_path / "a.mp4")
    assert len(read_frames(path)) == FRAME_COUNT
    data = bytearray(path.read_bytes())
    offset = data.index(b"moof", len(data) // 3) - 4
    data[offset : offset + 512] = bytes(512)
    path.write_bytes(data)
    with pytest.raises(InputError, match="damaged at frame"):
        read_frames(path)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "flv"])
def test_a_variable_frame_rate_is_not_damage(tmp_path, caplog, suffix):
    options = VARIABLE_RATE.replace("-vf", "-f lavfi -i sine=duration=2.6 -vf")
    frames = read_frames(run_ffmpeg(f"{options} {H264} -c:a aac", tmp_path / f"a.{suffix}"))
    assert [(frame.index, frame.dropped) for frame in frames] == [(index, 0) for index in range(30)]
    assert not caplog.text


def encode_black_png(size):
    def encode_chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    compressor = zlib.compressobj(1)
    rows = b"".join(compressor.compress(bytes(1 + size // 8)) for _ in range(size)) + compressor.flush()
    chunks = [b"IHDR" + struct.pack(">2I5B", size, size, 1, 3, 0, 0, 0), b"PLTE" + bytes(6), b"IDAT" + rows, b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(encode_chunk, chunks))


@pytest.mark.parametrize("sizes", [[16000], [64, 16000, 16000]])
def test_oversized_frames_are_rejected_before_allocation(tmp_path, sizes):
    path = tmp_path / "a.mov"
    with av.open(str(path), "w") as container:
        stream = container.add_stream("png", 10)
        stream.codec_context.width = stream.codec_context.height = 64  # the header understates the size
        stream.codec_context.pix_fmt = "rgb24"
        container.start_encoding()
        for index, size in enumerate(sizes):
            packet = av.Packet(encode_black_png(size))
            packet.stream = stream
            packet.pts = packet.dts = index * stream.time_base.denominator // 10
            container.mux(packet)
    script = (
        "import sys, pathlib, edgepose; from edgepose.media.sources.opening import open_source\n"
        "try: list(open_source(sys.argv[1]).iterate_frames())\n"
        "except edgepose.InputError as error: print(error)\n"
        "print(pathlib.Path('/proc/self/status').read_text().split('VmHWM:')[1].split()[0])"
    )
    message, peak_kilobytes = subprocess.check_output([sys.executable, "-c", script, path], text=True).splitlines()
    assert "exceeds the maximum" in message and int(peak_kilobytes) < 16000**2 // 1024


def test_a_concatenated_recording_with_oversized_frames_is_rejected(tmp_path):
    paths = [
        run_ffmpeg(f"-f lavfi -i color=size={size}:rate=10:duration=0.3 -c:v mjpeg", tmp_path / f"{size}.mjpeg")
        for size in ("64x64", "16400x16")
    ]
    with pytest.raises(InputError, match="exceeds the maximum"):
        read_frames(concatenate_files(paths, tmp_path / "a.mjpeg"))
