"""Person annotations, independent of the file format."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Callable, Iterable, Sequence

import numpy as np

from edgepose.core.arrays import Array, Size
from edgepose.core.keypoint_names import are_placeholders, find_flip_pairs, match_names, respell_names
from edgepose.core.skeletons import BUILT_IN_SKELETONS, MAX_KEYPOINTS, Skeleton, find_built_in_skeleton
from edgepose.errors import InputError

# The typical ratio of a person's mask area to box area. OKS needs an area, and many formats have none.
AREA_PER_BOX_AREA = 0.53
_MIN_CONFIDENCE = 0.5  # model-generated labels store a confidence in the visibility field
_MAX_COORDINATE = 1e9  # pixels
_INTEGER_PATTERN = re.compile(r"(\d+)(?:\.0*)?")
_STANDARD_NAMES = tuple(dict.fromkeys(name for skeleton in BUILT_IN_SKELETONS.values() for name in skeleton.joints))


@dataclass(frozen=True, eq=False)
class PersonAnnotation:
    joints: Array  # (K, 3): x, y, and 0 for unlabelled, 1 for occluded, 2 for visible
    box: Array  # x1, y1, x2, y2
    area: float
    crowd: bool = False
    head_size: float | None = None  # 0.6 of the head box's diagonal, as PCKh needs
    window: Array | None = None  # the crop box of the dataset's own protocol, if it differs from `box`
    low_confidence_count: int = 0  # keypoints dropped for low confidence
    has_empty_box: bool = False  # whether the file's box was empty

    @classmethod
    def create(cls, keypoints: Any, box: Any = None, area: float | None = None, **extras: Any) -> PersonAnnotation:
        """Create an annotation from (K, 3) `keypoints`, deriving `box` and `area` if they are missing."""
        keypoints = np.asarray(keypoints, np.float64).reshape(-1, 3)
        flags = keypoints[:, 2]
        labelled = flags >= _MIN_CONFIDENCE
        points = keypoints[labelled, :2]
        extent = np.concatenate([points.min(0), points.max(0)]) if len(points) else np.zeros(4)
        box = np.asarray(extent if box is None else box, np.float64).reshape(4)
        area = float(area or 0)
        if not (np.abs([*points.ravel(), *box, area / _MAX_COORDINATE]) < _MAX_COORDINATE).all():
            raise ValueError(
                f"a coordinate or the area is NaN, infinite or out of range (limit {_MAX_COORDINATE:g} px)"
            )
        has_empty_box = bool((box[2:] <= box[:2]).any() and (box != extent).any())
        box = extent if has_empty_box else box
        area = area if area > 0 else AREA_PER_BOX_AREA * float((box[2] - box[0]) * (box[3] - box[1]))
        normalised = np.column_stack([keypoints[:, :2], np.where(flags == 1, 1, 2)])
        low_confidence_count = int(((flags > 0) & ~labelled).sum())
        return cls(
            np.where(labelled[:, None], normalised, 0.0),
            box,
            area,
            low_confidence_count=low_confidence_count,
            has_empty_box=has_empty_box,
            **extras,
        )

    @property
    def labelled(self) -> Array:
        return self.joints[:, 2] > 0

    @property
    def scored(self) -> bool:
        """Whether training and evaluation use this person. Crowds and people without keypoints are ignored."""
        return not self.crowd and bool(self.labelled.any())

    @property
    def crop_box(self) -> Array:
        return self.box if self.window is None else self.window


@dataclass(frozen=True, eq=False)
class ImageAnnotation:
    id: int | str
    path: Path
    people: list[PersonAnnotation] = field(default_factory=list)
    size: Size | None = None

    @property
    def scored_people(self) -> list[PersonAnnotation]:
        return [person for person in self.people if person.scored]

    def require_size(self, size: Size) -> None:
        """Raise `InputError` if the labels are not for `size` (height, width), as with a resized or rotated copy."""
        if self.size not in (None, size):
            raise InputError(
                f"{self.path} is {size[0]}x{size[1]} after EXIF rotation, but its labels are for "
                f"{'x'.join(map(str, self.size or ()))}; use the images that were labelled"
            )


@dataclass(frozen=True, eq=False)
class Labels:
    source: Path
    skeleton: Skeleton
    images: Sequence[ImageAnnotation]
    is_exhaustively_annotated: bool = True  # whether each image's entry lists every person in it
    notes: tuple[str, ...] = ()  # what the reader skipped or assumed
    validation_sources: tuple[Path, ...] = ()  # the files that also name validation images
    other_files: tuple[Path, ...] = ()  # files read in addition to `source`

    @property
    def files(self) -> list[Path]:
        return [self.source, *self.other_files, *(image.path for image in self.images)]

    def format_summary(self) -> str:
        """Return one line that states what was read and what was skipped."""
        people = [person for image in self.images for person in image.people]
        scored = [person for person in people if person.scored]
        counts = {
            "crowds or people without keypoints are ignored": len(people) - len(scored),
            f"keypoints with a confidence under {_MIN_CONFIDENCE} are excluded": sum(
                person.low_confidence_count for person in people
            ),
            "empty boxes are replaced by the extent of the keypoints": sum(person.has_empty_box for person in scored),
        }
        read_summary = f"read {len(scored)} people with {len(self.skeleton)} keypoints in {len(self.images)} images"
        notes = [*self.notes, *(f"{count} {description}" for description, count in counts.items() if count)]
        return "; ".join([f"{read_summary} from {self.source}", *(notes or ["nothing is excluded"])])

    def with_images(self, images: Iterable[ImageAnnotation]) -> Labels:
        return replace(self, images=list(images))

    def with_people(self, transform: Callable[[PersonAnnotation], PersonAnnotation]) -> Labels:
        return self.with_images(replace(image, people=list(map(transform, image.people))) for image in self.images)

    def remap_to_skeleton(self, skeleton: Skeleton, owner: str) -> Labels:
        """Return the labels in the keypoint order of `skeleton`. `owner` names the skeleton's model in errors.

        Keypoints that have numbers instead of names are matched in numeric order.
        """
        label_names = self.skeleton.joints
        if len(label_names) != len(skeleton):
            raise InputError(
                f"{self.source} has {len(label_names)} keypoints per person, but {owner} has {len(skeleton)}; "
                "use labels and a model of one skeleton"
            )
        order = match_names(label_names, skeleton.joints)
        if order is None:
            unknown = next(name for name in respell_names(label_names, skeleton.joints) if name not in skeleton.joints)
            raise InputError(
                f"{self.source} has a keypoint {unknown!r} that {owner} lacks; "
                f"name them from: {', '.join(skeleton.joints)}"
            )
        conflict = find_flip_conflict(self.skeleton, skeleton, order)
        if conflict is not None:
            partner = label_names[self.skeleton.mirrored()[order[conflict]]]
            expected = label_names[order[skeleton.mirrored()[conflict]]]
            raise InputError(
                f"{self.source} has its keypoints in another order than {owner}: a flip (flip_idx) maps keypoint "
                f"{label_names[order[conflict]]} to {partner} in the labels, and to {expected} in {owner}; "
                "name the keypoints in kpt_names or `skeleton`, or correct flip_idx"
            )
        renamed = replace(self, skeleton=skeleton)
        if order == sorted(order):
            return renamed
        return renamed.with_people(lambda person: replace(person, joints=person.joints[order]))

    def require_people(self) -> None:
        if not any(image.scored_people for image in self.images):
            raise InputError(
                f"there is no person with a labelled keypoint ({self.format_summary()}); export keypoints too"
            )

    def require_images(self) -> None:
        require_image_files([image.path for image in self.images], self.source)


def require_image_files(paths: Sequence[Path], source: Path) -> None:
    """Raise `InputError` if any of `paths`, the images that the label file `source` names, is missing."""
    missing = [path for path in paths if not os.path.isfile(path)]
    if missing:
        raise InputError(
            f"{len(missing)} of the {len(paths)} images in {source} are missing, "
            f"such as {missing[0]}; point `images` at their directory"
        )


def find_flip_conflict(skeleton: Skeleton, target: Skeleton, order: Sequence[int]) -> int | None:
    """Return the index of a keypoint of `target` whose flip partner is another in `skeleton`, or None.

    `order` is the result of `match_names`. Where it rests on numbers alone, a conflict shows that it is wrong.
    """
    if not (are_placeholders(skeleton.joints) or are_placeholders(target.joints)):
        return None
    if not (skeleton.mirror_pairs and target.mirror_pairs):
        return None
    flip_indices = skeleton.mirrored()
    conflicts = (i for i, partner in enumerate(target.mirrored()) if flip_indices[order[i]] != order[partner])
    return next(conflicts, None)


def normalize_id(value: object) -> str:
    """Return a key for an id of any JSON type. 139, 139.0, "139" and the file stem 000000000139 share one."""
    is_integer = isinstance(value, float) and value.is_integer()
    text = f"{value:.0f}" if is_integer else str(value).strip()
    match = _INTEGER_PATTERN.fullmatch(text)
    return (match[1].lstrip("0") or "0") if match else text


def build_skeleton(names: Sequence[str], keypoint_count: int, edges: Sequence[tuple[int, int]] = ()) -> Skeleton:
    """Return the built-in skeleton with the keypoint `names`, or a new one. `edges` are pairs of indices."""
    if not 1 <= keypoint_count <= MAX_KEYPOINTS or (names and len(names) != keypoint_count):
        name_note = f", and names for {len(names)}" if names else ""
        raise ValueError(f"it has {keypoint_count} keypoints per person{name_note}; expected 1 to {MAX_KEYPOINTS}")
    respelled = respell_names([str(name) for name in names], _STANDARD_NAMES)
    keypoint_names = tuple("_".join(name.lower().replace("-", " ").split()) for name in respelled)
    duplicate = next((name for name in keypoint_names if keypoint_names.count(name) > 1), None)
    if duplicate is not None:
        raise ValueError(f"several keypoints are named {duplicate!r}")
    built_in = find_built_in_skeleton(keypoint_names)
    if built_in is not None:
        return built_in
    keypoint_names = keypoint_names or tuple(str(index) for index in range(keypoint_count))
    named_edges = [
        (keypoint_names[a], keypoint_names[b])
        for a, b in edges
        if 0 <= a < len(keypoint_names) and 0 <= b < len(keypoint_names)
    ]
    skeleton = Skeleton.from_dict({"joints": keypoint_names, **({"limbs": named_edges} if named_edges else {})})
    # Lower case hides the side in a name such as "LPaw", so the pairs come from the original spelling.
    pairs = tuple((respelled.index(left), respelled.index(right)) for left, right in find_flip_pairs(respelled))
    return replace(skeleton, mirror_pairs=pairs)
