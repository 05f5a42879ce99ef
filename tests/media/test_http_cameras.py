import http.server
import itertools
import struct
import threading
from contextlib import closing, contextmanager, suppress

import cv2
import numpy as np
import pytest

from edgepose import InputError
from edgepose.core.yuv import YuvFrame
from edgepose.media.sources.network import NetworkCapture
from edgepose.media.sources.opening import open_source

MULTIPART = "multipart/x-mixed-replace; boundary=frame"
CONFORMING_HEADER = "--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {length}\r\n\r\n"


def encode_jpeg(level, size=(48, 64)):
    return cv2.imencode(".jpg", np.full((*size, 3), level, np.uint8))[1].tobytes()


def add_thumbnail(jpeg):
    segment = b"Exif\0\0" + encode_jpeg(0, (8, 8))
    return jpeg[:2] + b"\xff\xe1" + struct.pack(">H", 2 + len(segment)) + segment + jpeg[2:]


def format_part(jpeg, header=CONFORMING_HEADER, trailer=b"\r\n"):
    return header.format(length=len(jpeg), short=len(jpeg) - 40, long=len(jpeg) + 40).encode() + jpeg + trailer


@contextmanager
def serve_camera(chunks, content_type=MULTIPART, repeat=True):
    """Yield the URL of a loopback server that sends `chunks` at 25 per second, and keeps the connection open."""
    stopped = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

        def do_GET(self):
            with suppress(ConnectionError):
                self.send_response(200)
                self.send_header("Content-Type", content_type)
                if content_type == "text/html":
                    self.send_header("Content-Length", len(chunks[0]))
                self.end_headers()
                for chunk in itertools.cycle(chunks) if repeat else chunks:
                    self.wfile.write(chunk)
                    if stopped.wait(0.04):
                        return
                stopped.wait()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/stream"
        finally:
            stopped.set()
            server.shutdown()


@pytest.mark.parametrize(
    ("header", "trailer", "content_type"),
    [
        pytest.param(CONFORMING_HEADER, b"\r\n", MULTIPART, id="conforming"),
        pytest.param(CONFORMING_HEADER[2:], b"\r\n", MULTIPART, id="boundary without dashes"),
        pytest.param("--frame\r\nContent-Length: {length}\r\n\r\n", b"\r\n", MULTIPART, id="no content type"),
        pytest.param(CONFORMING_HEADER.replace("jpeg", "jpg"), b"\r\n", MULTIPART, id="image/jpg"),
        pytest.param(CONFORMING_HEADER.replace("{length}", "{short}"), b"\r\n", MULTIPART, id="length too short"),
        pytest.param(CONFORMING_HEADER.replace("{length}", "{long}"), b"\r\n", MULTIPART, id="length too long"),
        pytest.param("--frame\nContent-Type: image/jpeg\n\n", b"\n", MULTIPART, id="bare line feeds"),
        pytest.param("--frame\r\nContent-Type: image/jpeg\r\n", b"", MULTIPART, id="no blank lines"),
        pytest.param(CONFORMING_HEADER[9:], b"\r\n--frame\r\n", MULTIPART, id="boundary after the image"),
        pytest.param(f"welcome\r\n{CONFORMING_HEADER}", bytes(7), MULTIPART, id="preamble and padding"),
        pytest.param("", b"", "application/octet-stream", id="no headers"),
    ],
)
def test_frames_are_read_with_any_multipart_syntax(caplog, header, trailer, content_type):
    levels = [40, 120, 200]
    parts = [format_part(encode_jpeg(level), header, trailer) for level in levels]
    with serve_camera(parts, content_type) as url, closing(open_source(url).iterate_frames()) as frames:
        received = list(itertools.islice(frames, 4))
    assert all(isinstance(frame.pixels, YuvFrame) and frame.size == (48, 64) for frame in received)
    assert {frame.image[0, 0, 0] for frame in received} <= set(levels) and not caplog.text


def test_every_image_is_decoded_without_waiting_for_the_next():
    truncated_part = format_part(encode_jpeg(0)[:100])
    data = format_part(add_thumbnail(encode_jpeg(40))) + truncated_part + format_part(encode_jpeg(200), trailer=b"")
    chunks = [data[:70], data[70:400], data[400:-1], data[-1:]]
    with serve_camera(chunks, repeat=False) as url:
        capture = NetworkCapture(url)
        images = [capture.retrieve()[1].to_bgr() for _ in range(2) if capture.grab()]
        capture.release()
    assert [(image.shape, image[0, 0, 0]) for image in images] == [((48, 64, 3), 40), ((48, 64, 3), 200)]


def test_an_oversized_image_is_rejected_from_its_header():
    jpeg = encode_jpeg(40).replace(struct.pack(">2H", 48, 64), struct.pack(">2H", 15000, 15000), 1)
    with serve_camera([format_part(jpeg)]) as url, pytest.raises(
        InputError, match="15000x15000, which exceeds the maximum"
    ):
        next(open_source(url).iterate_frames())


def test_the_error_identifies_a_web_page():
    page = b"<html><body><img src=/video></body></html>"
    with serve_camera([page], "text/html", repeat=False) as url, pytest.raises(InputError, match="web page"):
        open_source(url)
