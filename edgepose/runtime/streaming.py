"""Run a model over a source's frames, overlapping reading and inference."""

from __future__ import annotations

import collections
import functools
import queue
import threading
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import (
    TYPE_CHECKING,
    Any,
    Callable,
    Generator,
    Iterable,
    Iterator,
    List,
    Optional,
    Sequence,
    Tuple,
    TypeVar,
    Union,
)

import numpy as np

from edgepose._system.files import PathLike
from edgepose._system.threads import WorkerThread
from edgepose.analytics.events import PoseEvent
from edgepose.core.arrays import Array, Pixels, Size
from edgepose.core.poses import Poses
from edgepose.core.yuv import YuvFrame, to_bgr
from edgepose.errors import InputError
from edgepose.media.face_blur import StreamFaceLocator, blur_regions, get_min_face_score
from edgepose.media.faces import check_faces_can_be_located
from edgepose.media.sources.base import Frame, Source
from edgepose.media.sources.iterables import IterableSource, is_frame_iterable
from edgepose.media.sources.live import LiveSource
from edgepose.media.sources.opening import open_source
from edgepose.pipeline.base import PosePipeline
from edgepose.pipeline.top_down import warm_up_model
from edgepose.runtime.worker_pool import WorkerPool
from edgepose.tracking import LOW_SCORE_RATIO
from edgepose.tracking.events import TrackEvent

if TYPE_CHECKING:  # the tracker imports Numba, which is slow
    from edgepose.tracking.tracker import Tracker

SourceLike = Union[PathLike, int, Source]
Streamable = Union[SourceLike, Iterable[Any]]
Batches = Generator[List[Frame], None, None]
Estimates = Generator[Tuple[Frame, Optional[Poses]], None, None]
EstimateBatch = Callable[[List[Union[Pixels, YuvFrame]]], Sequence[Optional[Poses]]]  # None skips a frame
WarmUp = Callable[[Size], None]
Item = TypeVar("Item")

_END = object()


@dataclass(frozen=True, eq=False)
class PosedFrame:
    """One item of `PoseEstimator.stream`. It unpacks as `frame, poses`.

    A decoded video frame is converted to BGR only when `frame` is read, which unpacking does. Code that needs no image
    is faster as `for result in stream: result.poses`.

    Attributes:
        frame: A uint8 (height, width, 3) BGR array. Every read gives the same array, and you may draw on it.
        size: The (height, width) of `frame`, which needs no conversion.
        poses: The people in it.
        index: The frame's index, from 0.
        time: Seconds into the file, or for a camera `time.monotonic()` when the frame arrived.
        source: The name of the file or the camera, with any password hidden.
        dropped: How many frames of this source have been skipped, or lost to damage, so far.
        full_size: The (height, width) whose pixels the poses are in, if `frame` was decoded at a reduced size.
        events: With `track`, the tracker's events for this frame.
        reported_events: What `--events` and `--repetitions` found in this frame, or None if neither was given.
        face_regions: If faces are blurred, the (M, 3) x, y and radius of each circle that `frame` has blurred.
    """

    _pixels: Pixels | YuvFrame
    poses: Poses
    index: int
    time: float
    source: str
    dropped: int
    full_size: Size | None = None
    events: tuple[TrackEvent, ...] = ()
    reported_events: tuple[PoseEvent, ...] | None = None
    face_regions: Array | None = None

    @property
    def frame(self) -> Pixels:
        return to_bgr(self._pixels) if self.face_regions is None else self._blurred_frame

    @functools.cached_property
    def _blurred_frame(self) -> Pixels:
        assert self.face_regions is not None
        return blur_regions(to_bgr(self._pixels), self.face_regions)

    @property
    def size(self) -> Size:
        return self._pixels.shape[0], self._pixels.shape[1]

    def __iter__(self) -> Iterator[Any]:
        return iter((self.frame, self.poses))

    def __getstate__(self) -> dict[str, Any]:
        """Pickle and copy the BGR array, as a decoder's buffers cannot be."""
        frame = self.frame
        return {**vars(self), "_pixels": frame}

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON-serialisable record that `edgepose run --json` writes."""
        height, width = self.full_size or self.size
        frame_fields = {
            "frame": self.index,
            "time": round(self.time, 4),
            "source": self.source,
            "dropped": self.dropped,
        }
        record = {**frame_fields, "width": width, "height": height, **self.poses.to_dict()}
        if self.reported_events is not None:
            record["events"] = [event.to_dict() for event in self.reported_events]
        return record


def as_source(streamable: Any) -> Source:
    if isinstance(streamable, Source):
        return streamable
    return IterableSource(streamable) if is_frame_iterable(streamable) else open_source(streamable)


def get_min_score(threshold: float, track: bool | Tracker) -> float:
    """Return the minimum score to estimate. With `track`, poses below `threshold` are low-confidence detections."""
    return (LOW_SCORE_RATIO if track else 1) * threshold


def _get_tracker(track: bool | Tracker) -> Tracker:
    from edgepose.tracking.tracker import Tracker

    return track if isinstance(track, Tracker) else Tracker()


def stream_poses(
    streamable: Streamable,
    estimate: Callable[[Frame], Poses],
    track: bool | Tracker = False,
    warm_up: WarmUp = lambda size: None,
    threshold: float = 0.0,
) -> Generator[PosedFrame, None, None]:
    """Call `estimate` on each frame in order. An invalid source raises here, not at the first frame."""
    source = as_source(streamable)
    return _stream_results(source, _estimate_sequentially(source, estimate, warm_up), track, threshold)


def stream_model(
    streamable: Streamable,
    model: PosePipeline,
    track: bool | Tracker,
    threshold: float,
    wrap: Callable[[Callable[[list[Pixels | YuvFrame]], list[Poses]]], EstimateBatch] = lambda estimate: estimate,
    *,
    blur_faces: bool = False,
) -> Generator[PosedFrame, None, None]:
    """Stream as `stream_poses` does, concurrently where that is faster. `wrap` decorates the call for live frames.

    With `blur_faces`, each result's `frame` is blurred, so that no consumer of the results can show a face.
    """
    source = as_source(streamable)
    min_score = get_min_score(threshold, track)
    face_locator = None
    if blur_faces:
        if model.spec.is_end_to_end:
            raise InputError(
                "`blur_faces` cannot use an end-to-end model, which omits people below its threshold or beyond "
                "its `max_people`; use the original model"
            )
        check_faces_can_be_located(model.stages.last.spec.skeleton)
        face_locator = StreamFaceLocator(source.live)
        min_score = min(min_score, get_min_face_score(threshold, model.threshold))
    pool = WorkerPool(model, source, min_score)
    if isinstance(source, LiveSource):
        estimate = wrap(pool.batch)
        batches = _warm_up_new_sizes(source.iterate_batches(concurrency=pool.count), pool.warm_up)
        estimates = _estimate_batches(batches, lambda frames: estimate([frame.pixels for frame in frames]))
    elif pool.count > 1 and not _is_read_on_demand(source):
        estimates = pool.estimate_in_order(_read_frames(source))
    else:
        estimates = _estimate_sequentially(source, pool.estimate, functools.partial(warm_up_model, model))
    return _stream_results(source, _close_pool_after(estimates, pool), track, threshold, face_locator)


def _is_read_on_demand(source: Source) -> bool:
    """Return whether `source` must not be prefetched. Prefetching would add latency to a live source."""
    return source.live or source.length == 1 or source.max_in_flight == 1


def _stream_results(
    source: Source,
    estimates: Estimates,
    track: bool | Tracker,
    threshold: float,
    face_locator: StreamFaceLocator | None = None,
) -> Generator[PosedFrame, None, None]:
    tracker = _get_tracker(track) if track else None
    if not _is_read_on_demand(source):
        estimates = _prefetch_items(estimates)
    # The tracker runs on the caller's thread, so that its `events` and `lock` refer to the frame just yielded.
    return _track_image_reads(source, _build_results(estimates, tracker, source.live, threshold, face_locator))


def _track_image_reads(source: Source, results: Generator[PosedFrame, None, None]) -> Generator[PosedFrame, None, None]:
    """Set `source.prefetch_images` while the backend or the caller reads the BGR images of `results`."""
    with closing(results):
        for result in results:
            yield result
            if isinstance(result._pixels, YuvFrame):
                source.prefetch_images = result._pixels.was_read


def _read_frames(source: Source) -> Generator[Frame, None, None]:
    """Yield the frames of `source`, converted on this thread if their images are likely to be read."""
    with closing(source.iterate_frames()) as frames:
        for frame in frames:
            if source.prefetch_images:
                frame.prefetch_image()
            yield frame


def _estimate_sequentially(source: Source, estimate: Callable[[Frame], Poses], warm_up: WarmUp) -> Estimates:
    if source.size:
        warm_up(source.size)
    batches = _batch_frames(
        source.iterate_frames() if _is_read_on_demand(source) else _prefetch_items(_read_frames(source))
    )
    return _estimate_batches(
        _warm_up_new_sizes(batches, warm_up) if source.live else batches, lambda frames: map(estimate, frames)
    )


def _estimate_batches(batches: Batches, estimate: Callable[[list[Frame]], Iterable[Poses | None]]) -> Estimates:
    with closing(batches):
        for frames in batches:
            yield from zip(frames, estimate(frames))


def _close_pool_after(estimates: Estimates, pool: WorkerPool) -> Estimates:
    with closing(pool):
        yield from estimates


def _batch_frames(frames: Generator[Frame, None, None]) -> Batches:
    with closing(frames):
        for frame in frames:
            yield [frame]


def _warm_up_new_sizes(batches: Batches, warm_up: WarmUp) -> Batches:
    """Call `warm_up` for each new frame size, and drop that batch, which is stale after the warm-up."""
    warm_sizes: set[Size] = set()
    dropped_counts: collections.Counter[str] = collections.Counter()
    with closing(batches):
        for frames in batches:
            new_sizes = {frame.size for frame in frames} - warm_sizes
            if not new_sizes:
                yield [replace(frame, dropped=frame.dropped + dropped_counts[frame.source]) for frame in frames]
                continue
            for size in new_sizes:
                warm_up(size)
            warm_sizes |= new_sizes
            dropped_counts.update(frame.source for frame in frames)


def _build_results(
    estimates: Estimates,
    tracker: Tracker | None,
    by_source: bool,
    threshold: float,
    face_locator: StreamFaceLocator | None,
) -> Generator[PosedFrame, None, None]:
    trackers: dict[str, Tracker] = {}
    with closing(estimates):
        for frame, poses in estimates:
            if poses is None:
                continue
            face_regions = None
            if face_locator is not None:
                face_regions = face_locator.update_regions(frame, poses)
                poses = poses[poses.scores >= get_min_score(threshold, tracker is not None)]
            events: tuple[TrackEvent, ...] = ()
            if tracker is not None:
                source_key = frame.source if by_source else ""
                if source_key not in trackers:
                    trackers[source_key] = tracker.fresh() if trackers else tracker
                poses = trackers[source_key].update(poses, frame.time, frame=frame.pixels, threshold=threshold)
                events = trackers[source_key].events
            if frame.full_size is not None and frame.full_size != frame.size:
                poses = poses.scaled(*np.divide(frame.full_size, frame.size)[::-1])
            yield PosedFrame(
                frame.pixels,
                poses,
                frame.index,
                frame.time,
                frame.source,
                frame.dropped,
                frame.full_size,
                events,
                face_regions=face_regions,
            )


def _prefetch_items(items: Generator[Item, None, None]) -> Generator[Item, None, None]:
    """Yield `items`, produced one step ahead on a background thread."""
    item_queue: queue.Queue[Any] = queue.Queue(1)
    cancelled = threading.Event()

    def produce_items() -> None:
        try:
            with closing(items):
                for item in items:
                    item_queue.put(item)
                    if cancelled.is_set():
                        return
            item_queue.put(_END)
        except BaseException as error:
            item_queue.put(error)

    worker = WorkerThread(produce_items, lambda: _cancel_prefetch(cancelled, item_queue))
    try:
        while True:
            item = item_queue.get()
            if item is _END:
                return
            if isinstance(item, BaseException):
                raise item
            yield item
    finally:
        worker.stop()


def _cancel_prefetch(cancelled: threading.Event, item_queue: queue.Queue[Any]) -> None:
    cancelled.set()
    with suppress(queue.Empty):
        item_queue.get_nowait()
