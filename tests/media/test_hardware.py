"""A real GStreamer, with a software decoder instead of NVIDIA's. This shows nothing about the hardware."""

import gc
import importlib.machinery
import importlib.util
import itertools
import logging
import sys
import time
from contextlib import closing

import numpy as np
import pytest

from edgepose import InputError
from edgepose.media.ffmpeg import av
from edgepose.media.sources.opening import open_source
from edgepose.media.video import gstreamer
from edgepose.media.video.decoding import decode_packets
from tests.support.media import H264, PATTERN, VARIABLE_RATE, record_conversions, run_ffmpeg
from tests.support.rtsp import RtspCamera

GOP = f"{PATTERN} {H264} -g 10"


@pytest.fixture(scope="module")
def gstreamer_library():
    """Load Debian's python3-gi, which is not on a venv's path."""
    spec = importlib.machinery.PathFinder.find_spec("gi", ["/usr/lib/python3/dist-packages"])
    if spec is None:
        pytest.skip("needs python3-gi")
    if "gi" not in sys.modules:
        sys.modules["gi"] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules["gi"])
        except ImportError:
            del sys.modules["gi"]
            pytest.skip("python3-gi is for another Python")
    gst = gstreamer._load_gstreamer()
    if gst is None or not all(map(gst.ElementFactory.find, ("avdec_h264", "h264parse"))):
        pytest.skip("needs GStreamer's libav and bad plugins")


@pytest.fixture
def simulate_jetson(gstreamer_library, monkeypatch, caplog):
    """Return a function that simulates a Jetson, and returns a list that gets the size of each GStreamer frame."""

    def enable_decoder(decoder="avdec_{} name=decoder max-threads=1 ! videoconvert"):
        hardware_frames = []
        create_frame = gstreamer._create_i420_frame
        monkeypatch.setattr(gstreamer, "get_jetpack_version", lambda: 6)
        monkeypatch.setattr(
            gstreamer,
            "_create_i420_frame",
            lambda *arguments: hardware_frames.append(arguments[1:]) or create_frame(*arguments),
        )
        for name, codec in gstreamer.CODECS.items():
            monkeypatch.setitem(gstreamer.CODECS, name, codec._replace(decoder=decoder.format(codec.parser[:4])))
        return hardware_frames

    caplog.set_level(logging.WARNING)
    return enable_decoder


def read_frame_summaries(path):
    """Return (index, time, shape, hash) for each frame of `path`, and the `InputError` message or None."""
    frames = []
    try:
        for frame in open_source(path).iterate_frames():
            frames.append((frame.index, frame.time, frame.image.shape, hash(frame.image.tobytes())))
    except InputError as error:
        return frames, str(error)
    return frames, None


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a ! fakesink name=b.mp4", GOP),
        ("a.ts", GOP),
        ("a.mkv", f"{GOP} -s 162x98 -colorspace bt709 -color_range pc -aspect 2"),
        ("a.mov", f"{VARIABLE_RATE} {H264}"),
        ("a.mp4", f"{PATTERN} -c:v libx265 -preset ultrafast -x265-params log-level=none:keyint=10"),
    ],
)
def test_frames_and_times_match_software_decoding(simulate_jetson, tmp_path, caplog, name, options):
    path = run_ffmpeg(options, tmp_path / name)
    expected = read_frame_summaries(path)
    hardware_frames = simulate_jetson()
    assert read_frame_summaries(path) == expected and len(hardware_frames) == len(expected[0]) >= 30 and not caplog.text


@pytest.mark.parametrize("name", ["cut.mp4", "cut.mkv", "damaged.mp4", "joined.ts"])
def test_a_damaged_file_matches_software_frames_and_error(simulate_jetson, tmp_path, name):
    path = run_ffmpeg(f"{GOP} -vf fps=30 -movflags faststart", tmp_path / name)
    data = path.read_bytes()
    damage_offset = len(data) * 2 // 3
    variants = {
        "cut": data[:damage_offset],
        "damaged": data[:damage_offset] + bytes(3000) + data[damage_offset + 3000 :],
        "joined": data * 2,
    }
    path.write_bytes(variants[path.stem])
    frames, error = read_frame_summaries(path)
    hardware_frames = simulate_jetson()
    assert (error is None) == (path.stem != "cut")
    actual_frames, actual_error = read_frame_summaries(path)
    assert (
        hardware_frames
        and actual_error == error
        and [frame[:3] for frame in actual_frames] == [frame[:3] for frame in frames]
    )
    assert actual_frames[:60] == frames[:60]  # decoders may conceal the damage itself in different ways


@pytest.mark.parametrize(
    "decoder",
    [
        "absent name=decoder",
        "avdec_h264 name=decoder ! identity error-after=17",
        "avdec_h264 name=decoder ! identity drop-probability=0.3",
        "avdec_h264 name=decoder ! videoscale ! video/x-raw,width=80",
        "avdec_h264 name=decoder ! valve drop=true",
    ],
)
def test_decoder_failure_drops_no_frame(simulate_jetson, tmp_path, caplog, monkeypatch, decoder):
    if "valve" in decoder:
        monkeypatch.setattr("edgepose.media.video.hardware._DECODE_TIMEOUT_SECONDS", 0.2)
    path = run_ffmpeg(GOP, tmp_path / "a.mp4")
    expected = read_frame_summaries(path)
    simulate_jetson(decoder)
    assert read_frame_summaries(path) == expected and caplog.text.count("the hardware decoder failed") == 1


def test_environment_variable_selects_software_decoding(simulate_jetson, tmp_path, monkeypatch):
    path = run_ffmpeg(GOP, tmp_path / "a.mp4")
    hardware_frames = simulate_jetson()
    monkeypatch.setenv("EDGEPOSE_DECODER", "software")
    assert len(read_frame_summaries(path)[0]) == 40 and not hardware_frames
    monkeypatch.setenv("EDGEPOSE_DECODER", "gpu")
    assert "auto or software" in read_frame_summaries(path)[1]


@pytest.mark.slow
def test_a_camera_uses_gstreamer_and_falls_back_on_failure(simulate_jetson, tmp_path, person_frame, caplog):
    camera = RtspCamera(tmp_path, person_frame, width=256)
    hardware_frames = simulate_jetson("avdec_h264 name=decoder max-threads=1 ! identity error-after=25")
    camera.start()
    try:
        with closing(open_source(camera.url).iterate_frames()) as frames:
            send_times = [
                time.monotonic() - camera.measure_frame_age(frame.image)
                for frame in itertools.takewhile(lambda frame: frame.index < 40, frames)
            ]
    finally:
        camera.kill()
    assert len(hardware_frames) > 10 and "the hardware decoder failed" in caplog.text and "lost" not in caplog.text
    assert (np.diff(send_times) > -0.01).all()  # software does not show old frames again


def decode_as_live(path):
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        return [
            decoded_frame.get_pixels() for decoded_frame in decode_packets(stream, container.demux(stream), live=True)
        ]


@pytest.fixture
def decoder_properties(simulate_jetson, monkeypatch):
    """Return the dictionary of NVIDIA's properties that get set on a decoder which has them all."""
    simulate_jetson()
    properties = {}
    element_class = gstreamer._load_gstreamer().Element
    set_property = element_class.set_property

    def record_property(element, name, value):
        if element.get_name() == "decoder":
            properties[name] = value
        else:
            set_property(element, name, value)

    monkeypatch.setattr(element_class, "find_property", lambda element, name: True, raising=False)
    monkeypatch.setattr(element_class, "set_property", record_property, raising=False)
    return properties


@pytest.mark.parametrize(
    ("options", "disable_dpb", "low_latency"),
    [("-bf 0 -refs 1", True, True), ("-bf 0 -refs 3", False, True), ("-bf 2 -refs 1", False, False)],
)
def test_latency_properties_follow_the_streams_structure(
    decoder_properties, tmp_path, caplog, options, disable_dpb, low_latency
):
    path = run_ffmpeg(f"{GOP} {options}", tmp_path / "a.ts")
    assert len(decode_as_live(path)) == 40 and "failed" not in caplog.text
    assert (decoder_properties["disable-dpb"], decoder_properties["low-latency-mode"]) == (disable_dpb, low_latency)
    read_frame_summaries(path)
    assert not decoder_properties["disable-dpb"] and not decoder_properties["low-latency-mode"]


def test_software_fallback_when_a_stream_adds_reference_frames(decoder_properties, tmp_path, caplog):
    parts = [run_ffmpeg(f"{GOP} -bf 0 -refs {count}", tmp_path / f"{count}.ts") for count in (1, 3)]
    (tmp_path / "a.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    assert len(decode_as_live(tmp_path / "a.ts")) == 80
    assert decoder_properties["disable-dpb"] and "no longer has a single reference frame" in caplog.text


@pytest.mark.parametrize(
    ("tags", "colorimetry", "matrix"),
    [
        ("-colorspace bt709", "2:4:0:0", "bt601"),
        ("-colorspace smpte170m -color_range pc", "2:4:0:0", "bt601"),
        ("-colorspace bt709 -color_range pc", "2:4:0:0", "bt601"),
        ("-colorspace bt709 -color_range pc", "2:3:0:0", "bt709"),
    ],
)
def test_frames_are_tagged_with_the_converters_output_encoding(
    simulate_jetson, tmp_path, caplog, tags, colorimetry, matrix
):
    """`colorimetry` is GStreamer's range:matrix:transfer:primaries, here limited BT.601 or limited BT.709."""
    colors = "-f lavfi -i color=0x30c060:size=160x96:rate=10:duration=1,drawbox=w=80:c=0xc04030:t=fill"
    path = run_ffmpeg(f"{colors} {H264} {tags}", tmp_path / "a.mp4")
    expected = [frame.image for frame in open_source(path).iterate_frames()]
    # From YUV to YUV, videoconvert ignores a change of range alone.
    to_rgb = "videoconvert ! video/x-raw,format=RGB ! " if "pc" in tags else ""
    to_yuv = f"videoconvert ! video/x-raw,format=I420,colorimetry={colorimetry}"
    simulate_jetson(f"avdec_h264 name=decoder ! {to_rgb}{to_yuv} ! identity")
    frames = list(open_source(path).iterate_frames())
    assert {(frame.pixels.matrix, frame.pixels.full_range) for frame in frames[1:]} == {(matrix, False)}
    assert np.abs(np.array([frame.image for frame in frames], int) - expected).mean() < 2 and not caplog.text


def test_a_first_frame_in_an_unknown_encoding_is_rejected(simulate_jetson, tmp_path, caplog):
    path = run_ffmpeg(GOP, tmp_path / "a.mp4")
    expected = read_frame_summaries(path)
    simulate_jetson("avdec_h264 name=decoder ! videoconvert ! video/x-raw,format=GRAY8 ! videoconvert")
    assert read_frame_summaries(path) == expected and "first frame differs" in caplog.text


def test_hardware_frames_are_not_converted_and_outlive_the_pipeline(simulate_jetson, tmp_path, monkeypatch):
    path = run_ffmpeg(GOP, tmp_path / "a.mp4")
    expected = [frame.pixels for frame in open_source(path).iterate_frames()]
    hardware_frames = simulate_jetson()
    conversions = record_conversions(monkeypatch)
    frames = [frame.pixels for frame in open_source(path).iterate_frames()]
    gc.collect()
    assert len(hardware_frames) == len(frames) == 40 and not conversions
    for index in range(3):
        np.testing.assert_array_equal(*([frame.planes[index] for frame in clip] for clip in (frames, expected)))
