import functools
import http.server
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np
import pytest

from edgepose import InputError
from edgepose.media.ffmpeg import av
from edgepose.media.sinks import writers
from edgepose.media.sources.live import LiveSource
from edgepose.media.sources.opening import open_source
from tests.support.media import (
    H264,
    PATTERN,
    VARIABLE_RATE,
    VARIABLE_TIMES,
    probe_video,
    read_frames,
    require_program,
    run_ffmpeg,
    save_video,
)


def decode_first_frame_with_ffmpeg(path):
    return cv2.imread(str(run_ffmpeg(f"-i {path} -frames:v 1", path.with_suffix(".png"))))


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return run_ffmpeg(f"{PATTERN} {H264}", tmp_path_factory.mktemp("clip") / "clip.mp4")


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "ts", "flv", "h264"])
def test_every_container_gives_every_frame_at_its_time(tmp_path, clip, suffix):
    annex_b = "-bsf:v h264_mp4toannexb" if suffix == "avi" else ""
    frames = read_frames(run_ffmpeg(f"-i {clip} -c copy {annex_b}", tmp_path / f"a.{suffix}"))
    assert [frame.time for frame in frames] == pytest.approx(np.arange(40) / 10, abs=0.002)


@pytest.mark.parametrize("is_zero_padded", [True, False])
@pytest.mark.parametrize(("suffix", "options"), [("mkv", ""), ("mp4", "-movflags faststart"), ("avi", "-c:v mjpeg")])
def test_a_truncated_file_yields_its_frames_and_reports_the_end_position(
    tmp_path, clip, suffix, options, is_zero_padded
):
    path = run_ffmpeg(f"-i {clip} -c copy {options}", tmp_path / f"a.{suffix}")
    data = path.read_bytes()
    path.write_bytes(data[: len(data) * 6 // 10].ljust(len(data) * is_zero_padded, b"\0"))
    frames = []
    with pytest.raises(InputError, match="is truncated") as error:
        frames.extend(open_source(path).iterate_frames())
    assert 10 < len(frames) < 30 and f"frame {len(frames)} " in str(error.value)


@pytest.mark.parametrize(
    "options",
    [
        "-ss 1.25 -i {} -t 1.5 -c copy -f mp4",
        "-i {} -f lavfi -i sine=duration=7 -c:v copy -c:a pcm_s16le -f matroska",
        "-i {} -f lavfi -i sine=duration=4:sample_rate=8000 -c:v copy -c:a pcm_u8 -live 1 -f matroska",
        "-i {} -c copy -output_ts_offset 30 -f matroska",
        "-i {} -c copy -metadata title=caf\udce9 -f matroska",
    ],
)
def test_a_complete_file_is_not_reported_as_truncated(tmp_path, clip, options):
    assert len(read_frames(run_ffmpeg(options.format(clip), tmp_path / "a.video"))) >= 15


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_display_matrix_rotation_is_applied(tmp_path, clip, degrees):
    data = bytearray(clip.read_bytes())
    cos, sin = (round(65536 * function(np.radians(degrees))) for function in (np.cos, np.sin))
    matrix_offset = data.index(b"tkhd") + 44
    data[matrix_offset : matrix_offset + 20] = np.array([cos, sin, 0, -sin, cos], ">i4").tobytes()
    (tmp_path / "a.mp4").write_bytes(data)
    expected = np.rot90(read_frames(clip)[-1].image, -degrees // 90)
    np.testing.assert_array_equal(read_frames(tmp_path / "a.mp4")[-1].image, expected)


@pytest.mark.parametrize("tags", ["", "-colorspace bt709", "-color_range pc", "-colorspace bt709 -color_range pc"])
def test_colours_follow_the_tags_and_survive_saving(tmp_path, tags):
    path = run_ffmpeg(f"-f lavfi -i color=0x30c060:size=64x64:duration=0.1 -c:v ffv1 {tags}", tmp_path / "a.mkv")
    expected = decode_first_frame_with_ffmpeg(path)
    assert cv2.absdiff(read_frames(path)[0].image, expected).max() <= 3
    assert cv2.absdiff(decode_first_frame_with_ffmpeg(save_video(path, tmp_path / "b.mp4")), expected).max() <= 5


def test_a_change_of_size_is_kept_and_saved_without_stretching(tmp_path):
    parts = [
        run_ffmpeg(f"-f lavfi -i color=white:size={size}:rate=10:duration=1 {H264}", tmp_path / f"{size}.ts")
        for size in ("160x96", "64x128")
    ]
    (tmp_path / "a.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    frames = read_frames(tmp_path / "a.ts")
    assert [frame.image.shape[:2] for frame in frames] == [(96, 160)] * 10 + [(128, 64)] * 10
    assert frames[-1].time == pytest.approx(1.9)
    last_image = read_frames(save_video(tmp_path / "a.ts", tmp_path / "b.mp4"))[-1].image
    assert (last_image[48, :, 0] > 128).sum() == 48


@pytest.mark.parametrize(
    ("name", "audio_codec", "output_name"),
    [("a.mp4", "aac", "b.mp4"), ("a.mkv", "pcm_s16le", "b.mp4"), ("a.mov", "aac", "b.mkv"), ("a.mkv", "flac", "b.mov")],
)
def test_a_saved_video_preserves_timestamps_audio_and_aspect_ratio(tmp_path, name, audio_codec, output_name):
    beep = "-f lavfi -i aevalsrc=sin(3000*t)*gt(t\\,1):duration=2.6"
    options = VARIABLE_RATE.replace("-vf ", f"{beep} -vf setsar=2,")
    path = run_ffmpeg(f"{options} {H264} -c:a {audio_codec}", tmp_path / name)
    streams, times = probe_video(save_video(path, tmp_path / output_name))
    assert [streams["video"][key] for key in ("codec_name", "pix_fmt", "width", "height")] == [
        "h264",
        "yuv420p",
        320,
        96,
    ]
    assert times == pytest.approx(VARIABLE_TIMES, abs=0.002 if output_name.endswith("4") else 0.025)
    with av.open(str(tmp_path / output_name)) as container:
        tone_times = [frame.time for frame in container.decode(audio=0) if np.abs(frame.to_ndarray()).max() > 0.3]
    assert streams["audio"]["codec_name"] == "aac" and (tone_times[0], tone_times[-1]) == pytest.approx(
        (1, 2.6), abs=0.06
    )


@pytest.mark.integration
def test_names_need_not_be_utf8(tmp_path, clip):
    directory = tmp_path / os.fsdecode(b"caf\xe9 100%d")
    directory.mkdir()
    (directory / "a.mp4").write_bytes(clip.read_bytes())
    command = [
        sys.executable,
        "-m",
        "edgepose",
        "run",
        directory / "a.mp4",
        "--frames",
        "2",
        "--backend",
        "onnxruntime",
    ]
    strict_environment = {**os.environ, "PYTHONIOENCODING": "utf-8:strict"}
    subprocess.run(
        [*command, "--save", directory / "b.avi", "--json", directory / "b.json"], check=True, env=strict_environment
    )
    assert len(read_frames(directory / "b.avi")) == 2


class VideoRequestHandler(http.server.SimpleHTTPRequestHandler):
    """Serve files without range requests, and an unbounded motion-JPEG stream whose frame size changes."""

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        try:
            self.stream_camera() if self.path.startswith("/camera") else super().do_GET()
        except ConnectionError:
            return

    def stream_camera(self):
        self.send_response(200)
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        self.end_headers()
        for index in range(3000):
            jpeg = cv2.imencode(".jpg", np.zeros((48, 64 + 32 * (index // 5 % 2), 3), np.uint8))[1].tobytes()
            header = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
            self.wfile.write(header.encode() + jpeg + b"\r\n")
            time.sleep(0.02)


@pytest.fixture
def server_url(tmp_path):
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(VideoRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_video_on_a_web_server_is_a_file(tmp_path, server_url):
    path = run_ffmpeg(f"{PATTERN} -vf noise=alls=60:allf=t {H264} -crf 10", tmp_path / "a.mp4")
    frames = read_frames(f"{server_url}/a.mp4?user=a&code=SECRET")
    assert path.stat().st_size > 300_000 and [frame.index for frame in frames] == list(range(40))
    assert "SECRET" not in frames[0].source
    with pytest.raises(InputError, match="404"):
        open_source(f"{server_url}/b.mp4")


def test_an_unbounded_stream_is_a_camera_whose_size_may_change(server_url):
    source = open_source(f"{server_url}/camera")
    widths = set()
    with closing(source.iterate_frames()) as frames:
        for _, frame in zip(range(200), frames):
            widths.add(frame.image.shape[1])
            if len(widths) == 2:
                break
    assert source.live and widths == {64, 96}


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_killed_recording_plays_up_to_its_last_second(tmp_path, suffix):
    recording_script = (
        "import os, sys, pathlib, numpy; from edgepose.media.sinks import writers\n"
        "from edgepose.media.sources import live\n"
        "with writers.open_video_sink(pathlib.Path(sys.argv[1]), live.LiveSource([])) as write:\n"
        "    for n in range(90): write(numpy.full((64, 64, 3), n, 'uint8'), '', 500 + n / 30)\n"
        "    os.kill(os.getpid(), 9)"
    )
    assert (
        subprocess.run([sys.executable, "-c", recording_script, tmp_path / f"a.{suffix}"]).returncode == -signal.SIGKILL
    )
    assert read_frames(tmp_path / f"a.{suffix}")[-1].time > 2


def test_a_second_live_run_preserves_the_first_runs_output(tmp_path):
    video = tmp_path / "a.mp4"
    json_path = tmp_path / "a.jsonl"
    for run_number in (1, 2):
        with writers.open_video_sink(video, LiveSource([])) as write, writers.open_json_lines_sink(
            json_path, live=True
        ) as write_line:
            for index in range(run_number):
                write(np.zeros((63, 65, 3), np.uint8), "", index / 30)
            write_line({"frame": run_number})
        complete_lines = json_path.read_text()
        json_path.write_text(complete_lines + '{"frame":7,"ti')
    assert (len(read_frames(video)), len(read_frames(tmp_path / "a-2.mp4"))) == (1, 2)
    assert complete_lines == '{"frame":1}\n{"frame":2}\n'


@pytest.mark.slow
def test_chromium_plays_a_saved_video_and_a_recording(tmp_path):
    path = run_ffmpeg(f"{VARIABLE_RATE.replace('-vf', '-f lavfi -i sine=duration=2.6 -vf')} {H264}", tmp_path / "a.mp4")
    save_video(path, tmp_path / "saved.mp4")
    with writers.open_video_sink(tmp_path / "live.mp4", LiveSource([])) as write:
        for frame in read_frames(path):
            write(frame.image, "", frame.time)
    (tmp_path / "page.html").write_text(
        """<video muted autoplay src=saved.mp4></video><video muted autoplay src=live.mp4></video><script>
        Promise.all([...document.querySelectorAll("video")].map(video => new Promise(done => {
            video.onended = video.onerror = () => done([
                video.videoWidth, video.webkitDecodedFrameCount > 0, video.webkitAudioDecodedByteCount > 0,
                video.currentTime > 2.4])
        }))).then(results => console.log("played " + JSON.stringify(results) + " all"))</script>"""
    )
    options = ["--headless", "--no-sandbox", "--disable-gpu", "--enable-logging=stderr"]
    offline_options = [
        "--disable-background-networking",
        "--disable-component-update",
        "--host-resolver-rules=MAP * ~NOTFOUND",
    ]
    command = [
        "timeout",
        "120",
        require_program("chromium"),
        *options,
        *offline_options,
        f"--user-data-dir={tmp_path}/profile",
    ]
    with subprocess.Popen([*command, (tmp_path / "page.html").as_uri()], stderr=subprocess.PIPE, text=True) as browser:
        playback_match = next(filter(None, (re.search(r"played (.*) all", line) for line in browser.stderr)))
        browser.terminate()
    assert json.loads(playback_match[1]) == [[160, True, True, True], [160, True, False, True]]


@pytest.mark.integration
@pytest.mark.parametrize("arguments", [["-m", "edgepose", "run", "--show"], ["examples/webcam.py"]])
def test_a_window_opens_after_pyav_has_loaded(tmp_path, clip, arguments):
    short_clip = run_ffmpeg(f"-i {clip} -frames:v 3", tmp_path / "a.mp4")
    command = [
        require_program("xvfb-run"),
        "-a",
        "timeout",
        "-s",
        "KILL",
        "120",
        sys.executable,
        *arguments,
        short_clip,
    ]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
