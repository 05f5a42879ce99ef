"""CSI and V4L2 cameras, with fakes for OpenCV's capture and the driver. This shows nothing about the hardware."""

import fcntl
from contextlib import closing

import cv2
import numpy as np
import pytest

from edgepose.core.yuv import YuvFrame
from edgepose.media.sources import cameras, v4l2
from edgepose.media.sources.opening import open_source
from tests.support.service import ScriptedCapture


class PipelineCapture(ScriptedCapture):
    """Return an orange frame in the layout that OpenCV uses for the pipeline's last format."""

    def __init__(self, pipeline, backend):
        super().__init__()
        image = np.full((32, 48, 3), (20, 120, 240), np.uint8)
        self._array = cv2.cvtColor(image, cv2.COLOR_BGR2YUV_I420) if "format=I420 ! appsink" in pipeline else image

    def isOpened(self):
        return True

    def retrieve(self):
        return True, self._array.copy()


@pytest.mark.parametrize(("address", "is_yuv"), [("csi://0?flip=1", True), ("csi://0?width=820&height=616", False)])
def test_a_csi_camera_gives_i420_unless_its_rows_would_be_padded(monkeypatch, address, is_yuv):
    monkeypatch.setattr(cameras, "has_gstreamer", lambda: True)
    monkeypatch.setattr(cv2, "VideoCapture", PipelineCapture)
    with closing(open_source(address).iterate_frames()) as frames:
        frame = next(frames)
    assert isinstance(frame.pixels, YuvFrame) == is_yuv and frame.size == (32, 48)
    np.testing.assert_allclose(frame.image[0, 0], (20, 120, 240), atol=2)


@pytest.fixture
def install_device(tmp_path, monkeypatch):
    """Return a function that makes /dev/null a V4L2 device with a name and a first pixel format."""

    def install(name, fourcc):
        def ioctl(file, request, description):
            assert request == 0xC0405602 and description[:8] == b"\0\0\0\0\1\0\0\0" and len(description) == 64
            description[44:48] = fourcc

        (tmp_path / "null").mkdir()
        (tmp_path / "null/name").write_text(name)
        monkeypatch.setattr(v4l2, "SYSFS_DIRECTORY", tmp_path)
        monkeypatch.setattr(fcntl, "ioctl", ioctl)

    return install


@pytest.mark.parametrize("command", ["run", "serve"])
def test_a_raw_csi_sensor_opened_through_v4l2_names_the_csi_address(cli, install_device, command):
    install_device("vi-output, imx219 9-0010\n", b"RG10")
    assert "use csi://0" in cli.refused(command, "usb:///dev/null")


@pytest.mark.parametrize(("name", "fourcc"), [("vi-output, ar0234 11-0042\n", b"UYVY"), ("USB camera\n", b"GRBG")])
def test_other_v4l2_cameras_are_accepted(install_device, name, fourcc):
    install_device(name, fourcc)
    assert cameras.find_camera("usb:///dev/null").name == "usb:///dev/null"


def test_a_camera_number_is_checked_as_its_device(cli, monkeypatch):
    monkeypatch.setattr(cameras, "is_raw_csi_sensor", lambda device: str(device) == "/dev/video0")
    assert "use csi://0" in cli.refused("run", "0")
    assert cameras.find_camera("1").name == "usb://1"
