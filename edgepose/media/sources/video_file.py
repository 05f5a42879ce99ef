"""Reading a finite video: a local file, or a file on a web server."""

from __future__ import annotations

import bisect
import itertools
import logging
import math
import mmap
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Container, Generator, Iterator

from edgepose._system.redaction import redact_secrets
from edgepose.core.frames import MAX_FRAME_PIXELS, check_frame_size
from edgepose.errors import InputError
from edgepose.media.ffmpeg import DECODER_OPTIONS, av, get_file_url, has_timestamps, open_input, read_packets
from edgepose.media.sources.base import Frame, Source, sanitize_frame_rate
from edgepose.media.sources.network import copy_if_unseekable
from edgepose.media.video.damage import MAX_DECODER_DELAY, MAX_REORDER_DEPTH, DamageTracker
from edgepose.media.video.decoding import DecodedFrame, decode_packets
from edgepose.media.video.deep_video import measure_range_mapping

log = logging.getLogger(__name__)

_TEXT_CODECS = ("ansi", "bintext", "xbin", "idf")  # FFmpeg renders a text file as a video
_NO_DECODERS = {"codec_whitelist": "none"}
_FIXED_STREAM_FORMATS = {"mp4", "matroska", "avi", "mjpeg"}  # the header lists every stream
# With this flag the AVI demuxer follows the index. Without it, it skips damage and misnumbers the later frames.
_FOLLOW_AVI_INDEX = {"fflags": "+sortdts"}
_MAX_SINGLE_INDEX_BYTES = 1 << 30  # a larger AVI has several indexes, and lacks the last if recording was interrupted
_FRAGMENT_HEADER = b"moof\0\0\0\x10mfhd"
_SIZE_CAUSE = f"has a frame size that exceeds the maximum of {MAX_FRAME_PIXELS:,} pixels"
_UNKNOWN_AVI_LENGTH = 1 << 30
_DURATION_TOLERANCE_SECONDS = 0.05  # by which a complete file may be shorter than declared, besides one frame


class VideoFile(Source):
    """A video file's frames as a player shows them: upright, with square pixels and with presentation times."""

    def __init__(self, location: Path | str) -> None:
        if isinstance(location, Path):
            self.name = str(location)
            self.files = [location]
            self._url = get_file_url(location)
        else:
            self.name = redact_secrets(location)
            self._temporary_file = copy_if_unseekable(location)
            self._url = location if self._temporary_file is None else get_file_url(Path(self._temporary_file.name))
        self._demuxer_options: dict[str, str] = {}
        self._decoder_options: dict[str, str] = {}
        self._inspect_header()
        with self.open() as container:
            stream = container.streams.video[0]
            self._is_mp4 = "mp4" in container.format.name
            declared_rate = None if has_timestamps(container) else stream.codec_context.framerate
            self.rate = sanitize_frame_rate(float(declared_rate or stream.guessed_rate or stream.average_rate or 0))
            self._declared_duration = _get_declared_duration(container, stream)
            declared_frame_count = stream.frames if container.format.name != "avi" else 0  # AVI counts ticks
            self.length = declared_frame_count or round(self._declared_duration * self.rate) or None
            stream_start_time = float((stream.start_time or 0) * stream.time_base)
            # The timestamp, in seconds, that maps to time 0.
            self.start = min(stream_start_time, max((container.start_time or 0) / av.time_base, 0))
            self._range_mapping = measure_range_mapping(container)
        with closing(self._read_frames(None, _DamageSummary())) as frames:
            self.size = next(frames).size

    def open(self) -> Any:
        """Open and return the container. The caller must close it."""
        error_prefix = f"{self.name} is truncated, or is neither an image nor a video"
        try:
            container = open_input(self._url, self._demuxer_options, decoder_options=self._decoder_options)
        except av.FFmpegError:
            raise InputError(f"{error_prefix}; check the file") from None  # FFmpeg's error quotes the URL
        codec = container.streams.video[0].codec_context if container.streams.video else None
        try:
            if codec is None or codec.name in _TEXT_CODECS:
                raise InputError(f"{error_prefix}; check the file")
            if not codec.height:
                raise InputError(f"{error_prefix}, or {_SIZE_CAUSE}; check the file")
            check_frame_size(codec.height, codec.width, self.name)
        except InputError:
            container.close()
            raise
        return container

    def _inspect_header(self) -> None:
        """Check the declared frame size and choose the options for `open`, without decoding a frame as probing does."""
        with suppress(av.FFmpegError), open_input(self._url, _NO_DECODERS) as container:  # `open` reports errors
            codec = container.streams.video[0].codec_context if container.streams.video else None
            if codec is None or codec.name in _TEXT_CODECS:
                return
            check_frame_size(codec.height or 1, codec.width or 1, self.name)
            # DV's audio stream appears only with its first frame.
            if _FIXED_STREAM_FORMATS & set(container.format.name.split(",")) and codec.name != "dvvideo":
                self._decoder_options = DECODER_OPTIONS
            if container.format.name == "avi" and 0 < container.size < _MAX_SINGLE_INDEX_BYTES:
                self._demuxer_options = _FOLLOW_AVI_INDEX

    def iterate_frames(self, only: Container[int] | None = None) -> Generator[Frame, None, None]:
        """Yield every frame that can be decoded, or those whose index is in `only`.

        Frames lost to damage count in `index` and `dropped`, and one warning reports them. A truncated file
        raises `InputError` after its last frame.
        """
        summary = _DamageSummary()
        try:
            yield from self._read_frames(only, summary)
        except InputError:
            if summary.later_frame_count > MAX_REORDER_DEPTH:  # otherwise the truncation is the only damage
                summary.log_warning(self.name)
            raise
        except GeneratorExit:
            summary.log_warning(self.name)
            raise
        summary.log_warning(self.name)

    def _read_frames(self, only: Container[int] | None, summary: _DamageSummary) -> Generator[Frame, None, None]:
        frame_count = 0
        time = 0.0
        with self.open() as container:
            stream = container.streams.video[0]
            tracker = DamageTracker(stream, self.rate)
            packets = _PacketReader(container, tracker)
            for decoded_frame, lost_count, time in self._assign_times(self._decode_frames(packets), tracker, stream):
                if summary.first_location is None and (lost_count or decoded_frame.is_corrupt):
                    summary.first_location = f"frame {frame_count} ({max(time - lost_count / self.rate, 0):.1f} s)"
                summary.dropped += lost_count
                summary.later_frame_count += summary.first_location is not None
                index = frame_count + summary.dropped
                if only is None or index in only:
                    yield Frame(decoded_frame.get_pixels(), index, time, self.name, summary.dropped)
                frame_count += 1
        end_location = f"frame {frame_count} ({time:.1f} s)"
        if frame_count and packets.end_time + 1 / self.rate + _DURATION_TOLERANCE_SECONDS < self._declared_duration:
            raise InputError(
                f"{self.name} is truncated at {end_location} of {self._declared_duration:.1f} s; copy it again"
            )
        if packets.is_end_damaged or not frame_count or self._has_unread_fragments(packets.last_position):
            if tracker.has_rejected_size:
                raise InputError(
                    f"{self.name} {_SIZE_CAUSE}, or is truncated, at {end_location}; downscale it, or copy it again"
                )
            raise InputError(f"{self.name} is truncated or damaged at {end_location}; copy it again, or re-encode it")
        self.length = frame_count  # no longer an estimate

    def _has_unread_fragments(self, position: int) -> bool:
        """Return whether an MP4 fragment follows byte `position`. FFmpeg stops at a damaged fragment header."""
        if not (self._is_mp4 and self.files):
            return False
        with self.files[0].open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            # An interrupted recording may end inside the header of its next fragment, which is no loss.
            header_position = data.find(_FRAGMENT_HEADER, position)
            return header_position >= 0 and 0 <= data.find(b"mdat", header_position) < len(data) - len(b"mdat")

    def _decode_frames(self, packets: _PacketReader) -> Iterator[DecodedFrame]:
        last_timestamp = None
        for decoded_frame in decode_packets(packets.stream, packets, False, packets.record_error, self._range_mapping):
            last_timestamp = packets.tracker.get_timestamp(decoded_frame)
            yield decoded_frame
        if not packets.has_drain_failed:
            return
        # PyAV loses the frames still in the decoder's threads if draining fails, so one thread decodes the end again.
        with self.open() as container:
            stream = container.streams.video[0]
            stream.codec_context.thread_count = 1
            tail = itertools.islice(read_packets(container, stream), packets.find_restart_index(), None)
            decoded_frames = decode_packets(
                stream, packets.track_tail(tail), False, packets.record_error, self._range_mapping
            )
            for decoded_frame in decoded_frames:
                timestamp = packets.tracker.get_timestamp(decoded_frame)
                if last_timestamp is None or timestamp is None or timestamp > last_timestamp:
                    yield decoded_frame

    def _assign_times(
        self, decoded_frames: Iterator[DecodedFrame], tracker: DamageTracker, stream: Any
    ) -> Iterator[tuple[DecodedFrame, int, float]]:
        """Yield each decoded frame, the number of frames lost before it, and its time in seconds.

        Times never decrease, even in concatenated recordings.
        """
        start_time = math.inf if stream.container.format.name == "avi" else self.start
        time = -1 / self.rate
        for decoded_frame, lost_count in tracker.count_gaps(decoded_frames):
            ticks = tracker.get_timestamp(decoded_frame)
            expected_time = time + (1 + lost_count) / self.rate
            if ticks is None:
                time = expected_time
            else:
                timestamp_seconds = float(ticks * stream.time_base)
                if timestamp_seconds - start_time < max(time, 0) - 1e-6:
                    start_time = timestamp_seconds - expected_time
                time = max(timestamp_seconds - start_time, 0.0)
            yield decoded_frame, lost_count, time


@dataclass
class _DamageSummary:
    first_location: str | None = None
    dropped: int = 0
    later_frame_count: int = 0  # decoded from `first_location` on

    def log_warning(self, name: str) -> None:
        if self.first_location is not None:
            loss = f"{self.dropped} frame(s) are lost, and others" if self.dropped else "some frames"
            log.warning("%s is damaged, first at %s: %s may be distorted", name, self.first_location, loss)


class _PacketReader:
    """Iterate over the video packets, and record the end time of all streams and whether the last packet is intact."""

    def __init__(self, container: Any, tracker: DamageTracker) -> None:
        self.stream = container.streams.video[0]
        self.tracker = tracker
        self.end_time = 0.0
        self.last_position = 0  # byte offset
        self.is_end_damaged = False
        self.has_drain_failed = False
        self._container = container
        self._packet_count = 0
        self._keyframe_indices = [0]

    def __iter__(self) -> Iterator[Any]:
        for packet in read_packets(self._container, on_error=self._record_read_error):
            timestamp = packet.dts if packet.pts is None else packet.pts
            if timestamp is not None:
                self.end_time = max(self.end_time, float((timestamp + (packet.duration or 0)) * packet.time_base))
            self.last_position = max(self.last_position, packet.pos or 0)
            self.tracker.record_packet(packet)
            if packet.stream.index == self.stream.index:
                if packet.is_keyframe:
                    self._keyframe_indices.append(self._packet_count)
                self._packet_count += 1
                # Only the last counts, as a transport stream flags every join and every lost packet.
                self.is_end_damaged = packet.is_corrupt
                yield packet
        yield None

    def find_restart_index(self) -> int:
        """Return the index of a keyframe packet that precedes every packet still in the decoder."""
        return self._keyframe_indices[
            bisect.bisect(self._keyframe_indices, max(self._packet_count - MAX_DECODER_DELAY, 0)) - 1
        ]

    def track_tail(self, packets: Iterator[Any]) -> Iterator[Any]:
        """Yield `packets`, the end of the stream read again, and then None."""
        for packet in packets:
            self.is_end_damaged = packet.is_corrupt
            yield packet
        yield None

    def record_error(self, error: av.FFmpegError, packet: Any) -> None:
        """Record the decoder's `error` at `packet`, which is None while draining."""
        self.tracker.record_error(error)
        self.is_end_damaged = True
        if packet is None and has_timestamps(self._container):
            self.has_drain_failed = True

    def _record_read_error(self, error: av.FFmpegError) -> None:
        self.tracker.record_error(error)
        self.is_end_damaged = True


def _get_declared_duration(container: Any, stream: Any) -> float:
    """Return the duration in seconds that the header declares, or 0. FFmpeg estimates others from the file size."""
    format_names = container.format.name.split(",")
    if "avi" in format_names:
        return float(stream.frames * stream.time_base) if stream.frames < _UNKNOWN_AVI_LENGTH else 0.0
    if "mp4" in format_names:
        return float((stream.duration or 0) * stream.time_base)
    is_declared = ("matroska" in format_names or "flv" in format_names) and stream.duration is None
    return float(container.duration or 0) / av.time_base if is_declared else 0.0
