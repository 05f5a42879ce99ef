"""Images for calibration and conversion checks. They are read one at a time to limit memory use."""

from __future__ import annotations

import functools
import hashlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Callable, Iterable, Iterator, Sequence

import cv2
import numpy as np
from onnx import ModelProto

from edgepose.backends.onnxruntime.runner import OnnxRuntimeRunner
from edgepose.backends.runner import Runner
from edgepose.core.arrays import Array, Pixels
from edgepose.core.crops import Crops
from edgepose.core.letterbox import Letterbox
from edgepose.core.networks import Networks
from edgepose.core.spec import ModelSpec
from edgepose.datasets.formats import LABEL_SUFFIXES, read_labels
from edgepose.graph import editing
from edgepose.graph.models import Graphs
from edgepose.media.images.reading import read_image
from edgepose.media.sources.files import Files, ImageFile, open_file
from edgepose.model_files.onnx_file import OnnxNetwork
from edgepose.model_files.paths import resolve_model_path
from edgepose.pipeline.single_network import Pipeline

if TYPE_CHECKING:
    from edgepose.media.sources.video_file import VideoFile

_MAX_PEOPLE_PER_SAMPLE = 3  # for a top-down model, so that one crowd does not outweigh many images


@dataclass(frozen=True, eq=False)
class Sample:
    name: str
    image: Pixels
    boxes: Array | None = None  # for a top-down model
    is_sample: bool = False  # bundled with edgepose, not supplied by the user

    def iter_network_inputs(self, spec: ModelSpec) -> Iterator[Sequence[Pixels]]:
        """Yield the same inputs that the runtime would pass to a network with `spec`."""
        if self.boxes is None:
            letterbox = Letterbox.fit(self.image.shape[:2], spec)
            batch = np.empty((1, *letterbox.input_size, 3), np.uint8)
            letterbox.fill(batch[0], self.image)
            yield [batch]
            return
        for box in self.boxes:
            inputs = [np.empty(shape, np.uint8) for shape in spec.input_shapes(1)]
            Crops(box[None], spec).fill(inputs, self.image)
            yield inputs


def create_cpu_runners(graphs: Iterable[ModelProto]) -> Networks[Runner]:
    """Open `graphs`, one per network of a model, on ONNX Runtime."""
    return Networks.from_iterable(OnnxRuntimeRunner(OnnxNetwork.parse(graph.SerializeToString())) for graph in graphs)


def iter_network_inputs(samples: Iterable[Sample], graphs: Graphs) -> Iterator[Sequence[Pixels]]:
    """Yield the inputs of the last of `graphs`. A pose network gets its detector's boxes, or else the whole frame."""
    spec = editing.read_spec(graphs.last)
    detector = None if graphs.pose is None else Pipeline(create_cpu_runners([graphs.first]).first)
    for sample in samples:
        if detector is not None:
            boxes = _detect_boxes(detector, sample.image)[:_MAX_PEOPLE_PER_SAMPLE]
            sample = replace(sample, boxes=boxes if len(boxes) else np.array([[0.0, 0.0, *sample.image.shape[1::-1]]]))
        yield from sample.iter_network_inputs(spec)


def _detect_boxes(detector: Pipeline, image: Pixels) -> Array:
    return detector.family.person_boxes(detector(image, threshold=detector.threshold))


@functools.lru_cache(maxsize=None)
def _load_default_detector() -> Pipeline:
    return Pipeline(OnnxRuntimeRunner(OnnxNetwork.parse(resolve_model_path(None).read_bytes())))


def get_evenly_spaced_indices(count: int, max_count: int) -> list[int]:
    """Return up to `max_count` evenly spaced indices below `count`."""
    return [index * count // min(count, max_count) for index in range(min(count, max_count))]


@dataclass(frozen=True)
class CalibrationDataset:
    """A subset of a source's images. Each iteration reads them again."""

    origin: str
    indices: Sequence[int]
    read: Callable[[Sequence[int]], Iterator[tuple[str, Pixels]]]
    top_down: bool
    boxes: dict[str, Array] = field(default_factory=dict)  # by name: labelled, or detected on the first pass

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[Sample]:
        for name, image in self.read(self.indices):
            if self.top_down and name not in self.boxes:
                self.boxes[name] = _detect_boxes(_load_default_detector(), image)
            yield Sample(name, image, self.boxes[name][:_MAX_PEOPLE_PER_SAMPLE] if self.top_down else None)

    def select(self, subset_indices: Iterable[int]) -> CalibrationDataset:
        return CalibrationDataset(
            self.origin, [self.indices[index] for index in subset_indices], self.read, self.top_down, self.boxes
        )

    def subsample(self, count: int) -> CalibrationDataset:
        return self.select(get_evenly_spaced_indices(len(self), count))

    def compute_fingerprints(self) -> list[str]:
        """Return one digest per image, of its pixels and labelled boxes."""
        return [
            hashlib.sha256(np.ascontiguousarray(sample.image).data).hexdigest()
            + ("" if sample.boxes is None else str(sample.boxes.round().tolist()))
            for sample in self
        ]


def open_dataset(
    path: Path, spec: ModelSpec, max_count: int, image_directory: Path | None = None
) -> CalibrationDataset:
    """Open up to `max_count` evenly spaced images of `path`, which is a directory, a video or a label file."""
    boxes: dict[str, Array] = {}
    if path.suffix.lower() in LABEL_SUFFIXES:
        labels = read_labels(path, image_directory)
        labels = labels.with_images(
            labels.images[index] for index in get_evenly_spaced_indices(len(labels.images), max_count)
        )
        labels.require_images()
        files: Sequence[Path] = [image.path for image in labels.images]
        for image in labels.images:
            people = sorted(image.scored_people, key=lambda person: -person.area)
            boxes[str(image.path)] = np.array([person.crop_box for person in people if person.area > 0]).reshape(-1, 4)
    else:
        source = open_file(path)
        if not isinstance(source, (Files, ImageFile)):
            frame_count = source.length or sum(1 for _ in source.iterate_frames())
            return CalibrationDataset(
                str(path),
                get_evenly_spaced_indices(frame_count, max_count),
                functools.partial(_read_frames, source),
                not spec.multi_person,
            )
        files = source.files

    def read_images(indices: Sequence[int]) -> Iterator[tuple[str, Pixels]]:
        return ((str(files[index]), read_image(files[index])) for index in indices)

    return CalibrationDataset(
        str(path), get_evenly_spaced_indices(len(files), max_count), read_images, not spec.multi_person, boxes
    )


def _read_frames(video: VideoFile, indices: Sequence[int]) -> Iterator[tuple[str, Pixels]]:
    return ((f"{video.name}, frame {frame.index}", frame.image) for frame in video.iterate_frames(set(indices)))


def preload_samples(samples: Iterable[Sample], spec: ModelSpec) -> list[Sample]:
    """Load `samples` for repeated use, downscaled to the resolution that a final network with `spec` uses."""
    loaded = []
    for sample in samples:
        image = sample.image
        boxes = sample.boxes
        if spec.multi_person:
            size = Letterbox.fit(image.shape[:2], spec).scaled_size
            if size[0] < image.shape[0]:
                image = cv2.resize(image, size[::-1], interpolation=cv2.INTER_LINEAR)  # type: ignore[assignment]
        elif max(image.shape) > 1280:
            ratio = 1280 / max(image.shape)
            image = cv2.resize(image, None, fx=ratio, fy=ratio, interpolation=cv2.INTER_AREA)  # type: ignore[assignment]
            boxes = None if boxes is None else boxes * ratio
        loaded.append(replace(sample, image=image, boxes=boxes))
    return loaded
