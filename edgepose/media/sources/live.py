"""Live sources, which yield each camera's latest frame and reconnect when a connection is lost."""

from __future__ import annotations

import collections
import logging
import threading
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from enum import Enum
from typing import Callable, Generator, Sequence

import cv2

from edgepose._system.threads import WorkerThread
from edgepose.core.frames import check_frame_size
from edgepose.errors import InputError
from edgepose.media.sources.base import DEFAULT_FRAME_RATE, Frame, Source, sanitize_frame_rate
from edgepose.media.sources.cameras import Camera

log = logging.getLogger(__name__)

_MIN_RETRY_SECONDS = 0.25
_MAX_RETRY_SECONDS = 2.0
_MAX_BACKLOG_SECONDS = 1.0  # time limit for skipping the frames that a new connection has buffered
_FRAME_TIMEOUT_SECONDS = 3.0  # until a camera counts as lost; in frame intervals below 1 frame per second
_STALL_TIMEOUT_SECONDS = 60.0  # for one call to a camera's driver, whose own timeouts are all far shorter
_BATCH_SECONDS = 0.05  # target batch duration, since every frame of a batch waits for the whole batch


class CameraState(Enum):
    CONNECTING = "connecting"
    LIVE = "live"
    LOST = "lost"


class _CameraReader:
    """Read one camera continuously, so that no frames queue up, and keep only the latest frame."""

    def __init__(
        self, camera: Camera, frame_available: threading.Condition, retry_initial_connection: bool, source: Source
    ) -> None:
        self._source = source
        self._camera = camera
        self._frame_available = frame_available
        self._retry_initial_connection = retry_initial_connection
        self.stop_event = threading.Event()
        self._read_count = self._consumed_count = 0
        self._state = CameraState.CONNECTING
        self.latest_item: Frame | BaseException | None = None
        self.rate = DEFAULT_FRAME_RATE
        self.last_activity_time = time.monotonic()
        self.worker = WorkerThread(self._run_read_loop, self.stop_event.set)

    @property
    def state(self) -> CameraState:
        """Return the state, which is LOST after a frame timeout too: a disconnected cable raises no immediate error."""
        has_timed_out = time.monotonic() - self.last_activity_time > _FRAME_TIMEOUT_SECONDS * max(1.0, 1 / self.rate)
        return CameraState.LOST if has_timed_out and self._state is CameraState.LIVE else self._state

    def pop_frame(self) -> Frame:
        frame = self.latest_item
        self.latest_item = None
        if not isinstance(frame, Frame):
            raise frame or AssertionError("no frame is waiting")
        self._consumed_count += 1
        return replace(frame, dropped=frame.index + 1 - self._consumed_count)

    def _publish_item(self, item: Frame | BaseException) -> None:
        with self._frame_available:
            self.latest_item = item
            self._frame_available.notify()

    def _run_read_loop(self) -> None:
        retry_seconds = _MIN_RETRY_SECONDS
        try:
            while not self.stop_event.is_set():
                previous_read_count = self._read_count
                self.last_activity_time = time.monotonic()
                try:
                    self._connect_and_read()
                except InputError as error:
                    if not self._retry_initial_connection:
                        raise
                    self._mark_lost(f"{error}; waiting for it")
                else:
                    self._mark_lost(f"lost {self._camera.name}; reconnecting")
                retry_seconds = (
                    _MIN_RETRY_SECONDS
                    if self._read_count > previous_read_count
                    else min(2 * retry_seconds, _MAX_RETRY_SECONDS)
                )
                self.stop_event.wait(retry_seconds)
        except BaseException as error:
            self._publish_item(error)

    def _mark_lost(self, warning: str) -> None:
        if self._state is not CameraState.LOST and not self.stop_event.is_set():
            log.warning("%s", warning)
        self._state = CameraState.LOST

    def _connect_and_read(self) -> None:
        capture = self._camera.connect()
        try:
            self._read_until_lost(capture)
        finally:
            capture.release()
        if self._read_count == 0 and not self.stop_event.is_set():
            raise InputError(f"cannot read from {self._camera.name}; check its address, cable and password")

    def _read_until_lost(self, capture: cv2.VideoCapture) -> None:
        self.rate = sanitize_frame_rate(capture.get(cv2.CAP_PROP_FPS))
        connect_time = time.monotonic()
        is_caught_up = False
        while not self.stop_event.is_set():
            grab_start_time = time.monotonic()
            if not capture.grab():
                return
            now = self.last_activity_time = time.monotonic()
            # Frames that arrive with no wait were buffered while connecting, and are stale.
            if not is_caught_up:
                is_caught_up = now - grab_start_time > 0.75 / self.rate or now - connect_time > _MAX_BACKLOG_SECONDS
                continue
            succeeded, image = capture.retrieve()
            if not succeeded:
                return
            check_frame_size(image.shape[0], image.shape[1], f"a frame of {self._camera.name}")
            if self._state is CameraState.LOST:
                log.info("reading %s again", self._camera.name)
            self._state = CameraState.LIVE
            frame = Frame(image, self._read_count, now, self._camera.name)  # type: ignore[arg-type]
            self._publish_item(frame)
            self._read_count += 1
            if self._source.prefetch_images:  # after publishing, since GPU inference does not need BGR
                frame.prefetch_image()


class LiveSource(Source):
    """One or more cameras, served round-robin until `stop` is set or the caller closes the generator.

    A failed first connection raises `InputError`, unless `retry_initial_connection` is set. The consumer thread
    calls `heartbeat`
    several times per second, with or without frames, unless a camera's driver has stalled.
    """

    live = True

    def __init__(self, cameras: Sequence[Camera], retry_initial_connection: bool = False) -> None:
        names = [camera.name for camera in cameras]
        # Two addresses may differ only in a secret, and each camera needs a unique name.
        self._cameras = [
            replace(camera, name=f"{camera.name}#{index}") if names.count(camera.name) > 1 else camera
            for index, camera in enumerate(cameras)
        ]
        self.name = ", ".join(names)
        self.max_in_flight = len(cameras)
        self.stop = threading.Event()
        self.heartbeat: Callable[[], None] = lambda: None
        self._retry_initial_connection = retry_initial_connection
        self._readers: dict[str, _CameraReader] = {}

    def get_camera_states(self) -> dict[str, CameraState]:
        """Return each camera's state, keyed by camera name. This is thread-safe."""
        readers = self._readers
        names = (camera.name for camera in self._cameras)
        return {name: readers[name].state if name in readers else CameraState.CONNECTING for name in names}

    def iterate_frames(self) -> Generator[Frame, None, None]:
        with closing(self.iterate_batches(max_batch_size=1)) as batches:
            for (frame,) in batches:
                yield frame

    def iterate_batches(
        self, max_batch_size: int | None = None, concurrency: int = 1
    ) -> Generator[list[Frame], None, None]:
        """Yield the latest frame of each ready camera, least recently served first, without waiting to fill a batch.

        `concurrency` is the caller's concurrency: the number of frames that it processes in the time of one.
        """
        frame_available = threading.Condition()
        batch_size = concurrency
        with ExitStack() as stack:
            readers = collections.deque(
                _CameraReader(camera, frame_available, self._retry_initial_connection, self) for camera in self._cameras
            )
            self._readers = {camera.name: reader for camera, reader in zip(self._cameras, readers)}
            for reader in readers:
                stack.callback(reader.worker.stop)
            for reader in readers:  # signal all readers before joining any, so that their timeouts overlap
                stack.callback(reader.stop_event.set)
            while not self.stop.is_set():
                if all(time.monotonic() - reader.last_activity_time < _STALL_TIMEOUT_SECONDS for reader in readers):
                    self.heartbeat()
                with frame_available:
                    ready_readers = frame_available.wait_for(
                        lambda: [reader for reader in readers if reader.latest_item], 0.1
                    )[:batch_size]
                    frames = [reader.pop_frame() for reader in ready_readers]
                for reader in ready_readers:
                    readers.remove(reader)
                    readers.append(reader)
                    self.rate = reader.rate
                if frames:
                    start_time = time.perf_counter()
                    yield frames
                    frame_budget = int(_BATCH_SECONDS * len(frames) / (time.perf_counter() - start_time))
                    batch_size = max(
                        concurrency, min(frame_budget - frame_budget % concurrency, max_batch_size or frame_budget)
                    )
