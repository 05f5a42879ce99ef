"""The result of pose estimation, in the frame's own pixels."""

from __future__ import annotations

import numbers
from dataclasses import dataclass, replace
from typing import Any, Iterator, Mapping, NamedTuple, Sequence, overload

import numpy as np

from edgepose.core.arrays import Array, Floats, Ints
from edgepose.core.skeletons import COCO17, Skeleton
from edgepose.errors import InputError

MAX_PEOPLE = 100  # per frame
_FLOAT32 = np.dtype(np.float32)
_INT64 = np.dtype(np.int64)


class UnknownJointError(InputError, KeyError):
    """A joint name that the skeleton does not have."""

    __str__ = InputError.__str__


class Joint(NamedTuple):
    """One joint, in frame pixels. The score is from 0 to 1; at 0 it was not found, and the position is a guess."""

    x: float
    y: float
    score: float


@dataclass(frozen=True, eq=False)
class Person:
    """One row of `Poses`: `keypoints` (K, 2), `keypoint_scores` (K,), `score`, `box` (4,), `id` and `class_id`.

    Index it by a joint's name or number to get a `Joint`. An unknown name raises an `InputError` that is a `KeyError`.
    """

    keypoints: Floats
    keypoint_scores: Floats
    score: float
    box: Floats
    id: int | None
    skeleton: Skeleton
    class_id: int | None = None

    def __getitem__(self, joint: str | int) -> Joint:
        if isinstance(joint, str):
            if joint not in self.skeleton.joints:
                raise UnknownJointError(f"no keypoint is named {joint!r}; use one of {', '.join(self.skeleton.joints)}")
            joint = self.skeleton.joints.index(joint)
        x, y = self.keypoints[joint].tolist()
        return Joint(x, y, float(self.keypoint_scores[joint]))

    def to_dict(self) -> dict[str, Any]:
        """Return JSON-serialisable lists and numbers."""
        return {
            **({} if self.id is None else {"id": self.id}),
            **({} if self.class_id is None else {"class": self.class_id}),
            "score": round(self.score, 4),
            "box": _round_to_list(self.box, 2),
            "keypoints": _round_to_list(self.keypoints, 2),
            "keypoint_scores": _round_to_list(self.keypoint_scores, 4),
        }


def _round_to_list(values: Floats, decimals: int) -> Any:
    return values.astype(np.float64).round(decimals).tolist()


@dataclass(frozen=True, eq=False)
class Poses:
    """N people with K joints each, in the frame's pixels. Pixel centres are whole numbers.

    Attributes:
        keypoints: (N, K, 2) float32 x and y.
        keypoint_scores: (N, K) float32, from 0 to 1. A joint that was not found scores 0, and its position is a guess.
        scores: (N,) float32, from 0 to 1.
        boxes: (N, 4) float32 x1, y1, x2, y2.
        ids: (N,) int64, set by a `Tracker`, and -1 for a tentative track; otherwise None.
        skeleton: Names the K joints.
        classes: (N,) int64 indices into the spec's `classes`, for a model that has several; otherwise None.
        time: The `time` of the record that `from_json` read, in seconds; otherwise None.

    Arrays of other shapes raise `InputError`.

    Examples:
        >>> import numpy as np
        >>> from edgepose import Poses
        >>> poses = Poses(np.zeros((2, 17, 2)), np.ones((2, 17)), [0.9, 0.3], np.zeros((2, 4)))
        >>> confident = poses[poses.scores > 0.5]
        >>> len(confident), confident.shifted(10, 20)[0]["nose"]
        (1, Joint(x=10.0, y=20.0, score=1.0))
    """

    keypoints: Array
    keypoint_scores: Array
    scores: Array
    boxes: Array
    ids: Ints | None = None
    skeleton: Skeleton = COCO17
    classes: Ints | None = None
    time: float | None = None

    def __post_init__(self) -> None:
        person_count = np.size(self.scores)
        keypoint_count = len(self.skeleton.joints)
        self._coerce("keypoints", self.keypoints, _FLOAT32, (person_count, keypoint_count, 2))
        self._coerce("keypoint_scores", self.keypoint_scores, _FLOAT32, (person_count, keypoint_count))
        self._coerce("scores", self.scores, _FLOAT32, (person_count,))
        self._coerce("boxes", self.boxes, _FLOAT32, (person_count, 4))
        if self.ids is not None:
            self._coerce("ids", self.ids, _INT64, (person_count,))
        if self.classes is not None:
            self._coerce("classes", self.classes, _INT64, (person_count,))

    def _coerce(self, name: str, value: Any, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        array: Array = np.asarray(value, dtype)
        if array.shape != shape:
            raise InputError(f"{name} has shape {array.shape}; expected {shape} for skeleton {self.skeleton.name}")
        if array is not value:
            object.__setattr__(self, name, array)

    @classmethod
    def empty(cls, skeleton: Skeleton = COCO17) -> Poses:
        """Return poses with N = 0."""
        empty_array = np.zeros(0, np.float32)
        keypoint_count = len(skeleton)
        return cls(
            empty_array.reshape(0, keypoint_count, 2),
            empty_array.reshape(0, keypoint_count),
            empty_array,
            empty_array.reshape(0, 4),
            None,
            skeleton,
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Poses]) -> Poses:
        """Concatenate `parts`, dropping their ids."""
        names = ("keypoints", "keypoint_scores", "scores", "boxes")
        keypoints, keypoint_scores, scores, boxes = (
            np.concatenate([getattr(part, name) for part in parts]) for name in names
        )
        class_arrays = [part.classes for part in parts if part.classes is not None]
        classes = np.concatenate(class_arrays) if class_arrays and sum(map(len, class_arrays)) == len(scores) else None
        return cls(keypoints, keypoint_scores, scores, boxes, None, parts[0].skeleton, classes)

    def shifted(self, x: float, y: float) -> Poses:
        """Return the poses translated by `x` and `y` pixels, for example from a crop to the whole frame."""
        return replace(self, keypoints=self.keypoints + np.array([x, y]), boxes=self.boxes + np.array([x, y, x, y]))

    def scaled(self, x: float, y: float) -> Poses:
        """Return the poses in a frame that is resized by the factors `x` and `y`."""
        keypoints = (self.keypoints + 0.5) * (x, y) - 0.5
        boxes = (self.boxes + 0.5) * (x, y, x, y) - 0.5
        return replace(self, keypoints=keypoints, boxes=boxes)

    def __len__(self) -> int:
        return len(self.scores)

    def __iter__(self) -> Iterator[Person]:
        return (self[index] for index in range(len(self)))

    @overload
    def __getitem__(self, index: int) -> Person: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | Array) -> Poses: ...
    def __getitem__(self, index: Any) -> Person | Poses:
        """Return a `Person` for an integer `index`, and `Poses` for a slice, a list or a mask."""
        keypoints = self.keypoints[index]
        keypoint_scores = self.keypoint_scores[index]
        ids, classes = (None if values is None else values[index] for values in (self.ids, self.classes))
        if isinstance(index, numbers.Integral):
            row = int(index)
            track_id, class_id = (None if values is None else int(values) for values in (ids, classes))
            score = float(self.scores[row])
            return Person(keypoints, keypoint_scores, score, self.boxes[row], track_id, self.skeleton, class_id)
        scores = self.scores[index]
        return Poses(keypoints, keypoint_scores, scores, self.boxes[index], ids, self.skeleton, classes, self.time)

    def to_dict(self) -> dict[str, Any]:
        """Return JSON-serialisable lists and numbers."""
        return {
            **({} if self.time is None else {"time": self.time}),
            "keypoint_names": list(self.skeleton.joints),
            "people": [person.to_dict() for person in self],
        }

    @staticmethod
    def from_json(record: str | bytes | Mapping[str, Any], skeleton: Skeleton | None = None) -> Poses:
        """Parse one frame's `record` from `to_dict`, `edgepose run --json` or `edgepose serve`, as text or a mapping.

        The record's `keypoint_names` give the skeleton, and one without them has COCO's. Pass `skeleton` to get its
        order, limbs and sigmas instead. Any other record, or other keypoints than `skeleton`'s, raise `InputError`.
        """
        from edgepose.core import converters

        return converters.from_json(record, skeleton)

    def to_coco(self, image_id: int | str, category_id: int | Sequence[int] = 1) -> list[dict[str, Any]]:
        """Return an entry of a COCO keypoint results list for each person.

        `category_id` is a list with the id of each class, or the id of class 0, from which the others count up.
        """
        from edgepose.core import converters

        return converters.to_coco(self, image_id, category_id)

    def to_supervision(self, min_score: float = 0.1) -> Any:
        """Return a `supervision.KeyPoints`. Keypoints below `min_score` are set to (0, 0), which it does not draw.

        Without the `supervision` package, it raises `MissingDependencyError`.
        """
        from edgepose.core import converters

        return converters.to_supervision(self, min_score)

    def to_supervision_detections(self) -> Any:
        """Return the boxes as a `supervision.Detections`, with ids in `tracker_id`. People with id -1 are omitted.

        Without the `supervision` package, it raises `MissingDependencyError`.
        """
        from edgepose.core import converters

        return converters.to_supervision_detections(self)
