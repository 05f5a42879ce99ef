"""Keypoint names and skeleton topology."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, Mapping, Sequence

from edgepose._system.files import PathLike, as_path, read_json
from edgepose.core.keypoint_names import find_flip_pairs, respell_names
from edgepose.errors import InputError

MAX_KEYPOINTS = 256
_DEFAULT_SIGMA = 0.07


@dataclass(frozen=True)
class Skeleton:
    """A set of K joints.

    Attributes:
        name: The skeleton's name.
        joints: Each joint's name.
        parents: For each joint, the index of its parent, towards the torso. K denotes the person's centroid.
        limbs: Index pairs of the edges to draw.
        mirror_pairs: Index pairs that a horizontal flip swaps.
        sigmas: Each joint's OKS tolerance, relative to the person's size.

    Inconsistent fields raise `InputError`.
    """

    name: str
    joints: tuple[str, ...]
    parents: tuple[int, ...]
    limbs: tuple[tuple[int, int], ...]
    mirror_pairs: tuple[tuple[int, int], ...]
    sigmas: tuple[float, ...]

    def __post_init__(self) -> None:
        count = len(self.joints)
        if not 1 <= count <= MAX_KEYPOINTS or len(set(self.joints)) != count:
            raise InputError(f"skeleton {self.name!r} needs 1 to {MAX_KEYPOINTS} keypoints with distinct names")
        if len(self.sigmas) != count or not all(0 < sigma < 10 for sigma in self.sigmas):
            raise InputError(f"skeleton {self.name!r} needs one positive sigma for each of its {count} keypoints")
        if len(self.parents) != count or not all(0 <= parent <= count for parent in self.parents):
            raise InputError(f"skeleton {self.name!r} needs one valid parent for each of its {count} keypoints")
        if not all(0 <= index < count for pair in self.limbs + self.mirror_pairs for index in pair):
            raise InputError(f"skeleton {self.name!r} has a limb or mirror pair that names no keypoint")
        self.levels()

    def __len__(self) -> int:
        return len(self.joints)

    def levels(self) -> tuple[int, ...]:
        """Return each keypoint's depth in the tree whose root is the centroid."""
        levels = []
        for index, name in enumerate(self.joints):
            depth = 0
            while index != len(self):
                index = self.parents[index]
                depth += 1
                if depth > len(self):
                    raise InputError(f"skeleton {self.name!r}: the parents of {name!r} form a loop")
            levels.append(depth)
        return tuple(levels)

    def mirrored(self) -> tuple[int, ...]:
        """Return each keypoint's index after a horizontal flip."""
        partners = {a: b for pair in self.mirror_pairs for a, b in (pair, pair[::-1])}
        return tuple(partners.get(index, index) for index in range(len(self)))

    def to_dict(self) -> dict[str, Any]:
        """Return the fields of a skeleton file, with keypoints by name."""
        names = self.joints
        return {
            "name": self.name,
            "joints": list(names),
            "parents": {names[child]: names[parent] for child, parent in enumerate(self.parents) if parent < len(self)},
            "limbs": [[names[a], names[b]] for a, b in self.limbs],
            "mirror_pairs": [[names[a], names[b]] for a, b in self.mirror_pairs],
            "sigmas": list(self.sigmas),
        }

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Skeleton:
        """Build a skeleton from `fields`. Only `joints` is required: human keypoint names supply the other fields."""
        try:
            unknown_fields = set(fields.keys()) - {"name", "joints", "parents", "limbs", "mirror_pairs", "sigmas"}
            if unknown_fields:
                raise InputError(f"the skeleton has an unknown field {min(unknown_fields)!r}; see docs/models.md")
            if isinstance(fields["joints"], str):
                raise TypeError("'joints' must be a list")
            names = tuple(str(name) for name in fields["joints"])
            indices = {name: index for index, name in enumerate(names)}
            if not {"parents", "limbs", "sigmas"} <= set(fields.keys()):
                fields = _inherit_missing_fields(names, fields)

            def to_index_pairs(pairs: Any) -> tuple[tuple[int, int], ...]:
                return tuple((indices[str(a)], indices[str(b)]) for a, b in pairs)

            parent_edges = to_index_pairs(fields.get("parents", {}).items())
            return cls(
                name=str(fields.get("name", "custom")),
                joints=names,
                parents=tuple(dict(parent_edges).get(index, len(names)) for index in range(len(names))),
                limbs=to_index_pairs(fields["limbs"]) if "limbs" in fields else parent_edges,
                mirror_pairs=to_index_pairs(fields.get("mirror_pairs", find_flip_pairs(names))),
                sigmas=tuple(float(sigma) for sigma in fields.get("sigmas", [_DEFAULT_SIGMA] * len(names))),
            )
        except KeyError as error:
            raise InputError(f"the skeleton has no keypoint or field named {error}; see docs/models.md") from error
        except (TypeError, ValueError, AttributeError, OverflowError) as error:
            raise InputError(f"the skeleton is malformed ({error}); see docs/models.md") from error


def _inherit_missing_fields(keypoint_names: Sequence[str], fields: Mapping[str, Any]) -> dict[str, Any]:
    """Complete `fields` from the built-in body with the most names in common, skipping absent ancestors."""
    standard_names = respell_names(
        keypoint_names, [*dict.fromkeys(name for body in BODY_SKELETONS for name in body.joints)]
    )
    user_names = dict(zip(standard_names, keypoint_names))
    body = max(BODY_SKELETONS, key=lambda skeleton: len(user_names.keys() & set(skeleton.joints)))
    names = [*(user_names.get(name) for name in body.joints), None]  # the last is the centroid
    parents = {}
    for child, parent in zip(names, body.parents):
        while parent < len(body) and names[parent] is None:
            parent = body.parents[parent]
        if child and names[parent]:
            parents[child] = names[parent]
    torso_edges = [(names[a], names[b]) for a, b in body.limbs if names[a] and names[b] and body.parents[a] != b]
    sigmas = dict(zip(names, body.sigmas))
    tree = {} if "parents" in fields else {"parents": parents, "limbs": [*parents.items(), *torso_edges]}
    return {**tree, "sigmas": [sigmas.get(name, _DEFAULT_SIGMA) for name in keypoint_names], **fields}


_COCO_SIGMAS = {
    "nose": 0.026, "eye": 0.025, "ear": 0.035, "shoulder": 0.079, "elbow": 0.072, "wrist": 0.062,
    "hip": 0.107, "knee": 0.087, "ankle": 0.089,
}  # fmt: skip
# COCO has no sigma for these, so each uses the nearest keypoint's.
_SIGMAS = {**_COCO_SIGMAS, "pelvis": 0.107, "thorax": 0.079, "neck": 0.079, "top": 0.079}
_SIDES = ("left", "right")
_LIMB_PARENTS = {
    f"{side}_{child}": f"{side}_{parent}"
    for side in _SIDES
    for child, parent in (("elbow", "shoulder"), ("wrist", "elbow"), ("knee", "hip"), ("ankle", "knee"))
}
_LEGS = "right_ankle right_knee right_hip left_hip left_knee left_ankle"
_ARMS = "right_wrist right_elbow right_shoulder left_shoulder left_elbow left_wrist"
_NECK_TORSO_EDGES = (
    "left_shoulder-neck right_shoulder-neck left_hip-right_hip left_shoulder-left_hip right_shoulder-right_hip"
)


def _build_body_skeleton(name: str, keypoint_names: str, head_parents: dict[str, str], torso_edges: str) -> Skeleton:
    parents = {**_LIMB_PARENTS, **head_parents}
    return Skeleton.from_dict(
        {
            "name": name,
            "joints": keypoint_names.split(),
            "parents": parents,
            "limbs": [*parents.items(), *(edge.split("-") for edge in torso_edges.split())],
            "sigmas": [_SIGMAS[keypoint.rpartition("_")[2]] for keypoint in keypoint_names.split()],
        }
    )


COCO17 = _build_body_skeleton(
    "coco17",
    " ".join(["nose", *(f"{side}_{part}" for part in list(_COCO_SIGMAS)[1:] for side in _SIDES)]),
    {"left_eye": "nose", "right_eye": "nose", "left_ear": "left_eye", "right_ear": "right_eye"},
    "left_shoulder-right_shoulder left_hip-right_hip left_shoulder-left_hip right_shoulder-right_hip",
)
MPII16 = _build_body_skeleton(
    "mpii16",
    f"{_LEGS} pelvis thorax upper_neck head_top {_ARMS}",
    {"head_top": "upper_neck"},
    "left_hip-pelvis right_hip-pelvis pelvis-thorax thorax-upper_neck left_shoulder-thorax right_shoulder-thorax",
)
LSP14 = _build_body_skeleton(
    "lsp14",
    f"{_LEGS} {_ARMS} neck head_top",
    {"head_top": "neck"},
    _NECK_TORSO_EDGES,
)
BODY_SKELETONS = (COCO17, MPII16, LSP14)
# A box is a pose whose two keypoints are its corners, so that conversion validates a detector like any other model.
BOX_CORNERS = Skeleton.from_dict({"name": "box", "joints": ["top_left", "bottom_right"], "mirror_pairs": []})

# The datasets' sigmas, in thousandths, as MMPose lists them.
_HAND_SIGMAS = (29, 22, 35, 37, 47, 26, 25, 24, 35, 18, 24, 22, 26, 17, 21, 21, 32, 20, 19, 22, 31)
_FACE_SIGMAS = (
    42, 43, 44, 43, 40, 35, 31, 25, 20, 23, 29, 32, 37, 38, 43, 41, 45, 13, 12, 11, 11, 12, 12, 11, 11, 13, 15, 9, 7,
    7, 7, 12, 9, 8, 16, 10, 17, 11, 9, 11, 9, 7, 13, 8, 11, 12, 10, 34, 8, 8, 9, 8, 8, 7, 10, 8, 9, 9, 9, 7, 7, 8, 11,
    8, 8, 8, 10, 8,
)  # fmt: skip
# (first, last, pair count) of the face ranges that a flip reverses: jaw, brows, nostrils, eyelids and lips.
_FACE_FLIP_RANGES = (
    (0, 16, 8), (17, 26, 5), (31, 35, 2), (36, 45, 4), (40, 47, 2), (48, 54, 3), (55, 59, 2), (60, 64, 2), (65, 67, 1),
)  # fmt: skip
_FINGERS = ("thumb", "forefinger", "middle_finger", "ring_finger", "pinky_finger")
_FOOT = ("big_toe", "small_toe", "heel")
_FOOT_PARENTS = {f"{side}_{part}": f"{side}_ankle" for side in _SIDES for part in _FOOT}


def _parse_parent_chains(*chains: str) -> dict[str, str]:
    """Map each keypoint to its parent, given `chains` of space-separated names from root to leaf."""
    return {child: parent for chain in chains for parent, child in zip(chain.split(), chain.split()[1:])}


def _build_hand_parents(root: str, prefix: str = "") -> dict[str, str]:
    return _parse_parent_chains(
        *(" ".join([root, *(f"{prefix}{finger}{n}" for n in range(1, 5))]) for finger in _FINGERS)
    )


def _build_skeleton(
    name: str, keypoint_names: Sequence[str], parents: Mapping[str, str], sigmas: Sequence[int], **fields: Any
) -> Skeleton:
    scaled_sigmas = [sigma / 1000 for sigma in sigmas]
    return Skeleton.from_dict(
        {"name": name, "joints": keypoint_names, "parents": parents, "sigmas": scaled_sigmas, **fields}
    )


def _extend_coco_skeleton(
    name: str,
    keypoint_names: Sequence[str],
    parents: Mapping[str, str],
    sigmas: Sequence[int],
    flip_pairs: Sequence[Any] = (),
) -> Skeleton:
    body = COCO17.to_dict()
    keypoint_names = [*COCO17.joints, *keypoint_names]
    sigmas = [*(round(1000 * sigma) for sigma in COCO17.sigmas), *sigmas]
    edges = [*body["limbs"], *parents.items()]
    flip_pairs = [*find_flip_pairs(keypoint_names), *flip_pairs]
    return _build_skeleton(
        name, keypoint_names, {**body["parents"], **parents}, sigmas, limbs=edges, mirror_pairs=flip_pairs
    )


def _build_whole_body_skeleton() -> Skeleton:
    hands = {
        keypoint: parent
        for side in _SIDES
        for keypoint, parent in {
            f"{side}_hand_root": f"{side}_wrist",
            **_build_hand_parents(f"{side}_hand_root", f"{side}_"),
        }.items()
    }
    keypoint_names = [*_FOOT_PARENTS, *(f"face_{index}" for index in range(68)), *hands]
    sigmas = [68, 66, 66, 92, 94, 94, *_FACE_SIGMAS, *_HAND_SIGMAS, *_HAND_SIGMAS]
    flip_pairs = [
        (f"face_{a + step}", f"face_{b - step}") for a, b, count in _FACE_FLIP_RANGES for step in range(count)
    ]
    return _extend_coco_skeleton("wholebody133", keypoint_names, {**_FOOT_PARENTS, **hands}, sigmas, flip_pairs)


HALPE26 = _extend_coco_skeleton(
    "halpe26",
    ["head", "neck", "hip", *(f"{side}_{part}" for part in _FOOT for side in _SIDES)],
    {**_parse_parent_chains("hip neck head"), **_FOOT_PARENTS},
    [26, 26, 66, *[79] * 6],
)
WHOLEBODY133 = _build_whole_body_skeleton()
HAND21 = _build_skeleton("hand21", ["wrist", *_build_hand_parents("wrist")], _build_hand_parents("wrist"), _HAND_SIGMAS)


def add_hand_keypoints(body: Skeleton, wrist_names: Sequence[str] = ("left_wrist", "right_wrist")) -> Skeleton:
    """Return `body` followed by the left and right hands of `WHOLEBODY133`, attached to `wrist_names`."""
    hand_names = WHOLEBODY133.joints[-2 * len(HAND21) :]
    if set(hand_names) & set(body.joints):
        raise InputError(f"the skeleton {body.name!r} already has hand keypoints; remove `hands`")
    all_parents = WHOLEBODY133.to_dict()["parents"]
    parents = {name: all_parents[name] for name in hand_names}
    parents.update(zip(("left_hand_root", "right_hand_root"), wrist_names))
    fields = body.to_dict()
    return Skeleton.from_dict(
        {
            "name": f"{body.name}_hands",
            "joints": [*body.joints, *hand_names],
            "parents": {**fields["parents"], **parents},
            "limbs": [*fields["limbs"], *parents.items()],
            "mirror_pairs": [*fields["mirror_pairs"], *find_flip_pairs(hand_names)],
            "sigmas": [*body.sigmas, *HAND21.sigmas, *HAND21.sigmas],
        }
    )


CROWDPOSE14 = _build_body_skeleton(
    "crowdpose14",
    " ".join([*COCO17.joints[5:], "head_top", "neck"]),
    {"head_top": "neck"},
    _NECK_TORSO_EDGES,
)
_ANIMAL_LEGS = _parse_parent_chains(
    *(f"neck {side}_shoulder {side}_elbow {side}_front_paw" for side in _SIDES),
    *(f"root_of_tail {side}_hip {side}_knee {side}_back_paw" for side in _SIDES),
)
AP10K = _build_skeleton(
    "ap10k",
    ["left_eye", "right_eye", "nose", "neck", "root_of_tail", *_ANIMAL_LEGS],
    {**_parse_parent_chains("neck nose left_eye", "nose right_eye", "neck root_of_tail"), **_ANIMAL_LEGS},
    [25, 25, 26, 35, 35, *[79, 72, 62] * 2, *[107, 87, 89] * 2],
)


def _build_paf_skeleton(name: str, keypoint_names: str, limb_indices: str) -> Skeleton:
    """Build a skeleton whose `limb_indices`, such as "1-8 8-9", have the order and direction of the fields."""
    names = keypoint_names.split()
    parents = {**COCO17.to_dict()["parents"], **dict.fromkeys(("nose", "left_shoulder", "right_shoulder"), "neck")}
    parents.update((child, parent) for child, parent in _FOOT_PARENTS.items() if child in names)
    # A foot keypoint uses the ankle's sigma.
    sigmas = [_SIGMAS.get(keypoint.rpartition("_")[2], _SIGMAS["ankle"]) for keypoint in names]
    limbs = [[names[int(index)] for index in limb.split("-")] for limb in limb_indices.split()]
    return Skeleton.from_dict({"name": name, "joints": names, "parents": parents, "limbs": limbs, "sigmas": sigmas})


_OPENPOSE_UPPER_BODY = "nose neck right_shoulder right_elbow right_wrist left_shoulder left_elbow left_wrist"
_OPENPOSE_LEGS_AND_FACE = (
    "right_hip right_knee right_ankle left_hip left_knee left_ankle right_eye left_eye right_ear left_ear"
)
OPENPOSE18 = _build_paf_skeleton(
    "openpose18",
    f"{_OPENPOSE_UPPER_BODY} {_OPENPOSE_LEGS_AND_FACE}",
    "1-8 8-9 9-10 1-11 11-12 12-13 1-2 2-3 3-4 2-16 1-5 5-6 6-7 5-17 1-0 0-14 0-15 14-16 15-17",
)
BODY25 = _build_paf_skeleton(
    "body25",
    " ".join([_OPENPOSE_UPPER_BODY, "mid_hip", _OPENPOSE_LEGS_AND_FACE, *_FOOT_PARENTS]),
    "1-8 9-10 10-11 8-9 8-12 12-13 13-14 1-2 2-3 3-4 2-17 1-5 5-6 6-7 5-18 1-0 0-15 0-16 15-17 16-18 "
    "14-19 19-20 14-21 11-22 22-23 11-24",
)
TRTPOSE18 = _build_paf_skeleton(
    "trtpose18",
    " ".join([*COCO17.joints, "neck"]),
    "15-13 13-11 16-14 14-12 11-12 5-7 6-8 7-9 8-10 1-2 0-1 0-2 1-3 2-4 3-5 4-6 17-0 17-5 17-6 17-11 17-12",
)
PAF_SKELETONS = (OPENPOSE18, BODY25, TRTPOSE18)
BUILT_IN_SKELETONS = {
    skeleton.name: skeleton
    for skeleton in (*BODY_SKELETONS, HALPE26, WHOLEBODY133, HAND21, AP10K, CROWDPOSE14, *PAF_SKELETONS)
}
_SKELETONS_BY_COUNT = {len(skeleton): skeleton for skeleton in (COCO17, HALPE26, WHOLEBODY133, HAND21, CROWDPOSE14)}
_SKELETONS_WITH_HANDS = (add_hand_keypoints(COCO17), add_hand_keypoints(HALPE26))
# Datasets that have the same keypoint count as a more common one.
_SKELETONS_BY_DATASET = {("ap10k", 17): AP10K, ("mpii", 16): MPII16, ("lsp", 14): LSP14, ("crowdpose", 14): CROWDPOSE14}


def find_built_in_skeleton(names: Sequence[str]) -> Skeleton | None:
    """Return the built-in skeleton that has exactly these keypoint `names`, in this order."""
    skeletons = (*BUILT_IN_SKELETONS.values(), *_SKELETONS_WITH_HANDS)
    return next((skeleton for skeleton in skeletons if skeleton.joints == tuple(names)), None)


def is_human_body(skeleton: Skeleton) -> bool:
    """Return whether `skeleton` names both shoulders and both wrists, which a hand, a face or a quadruped lacks."""
    required_names = [f"{side}_{part}" for side in _SIDES for part in ("shoulder", "wrist")]
    return set(required_names) <= set(respell_names(skeleton.joints, required_names))


def create_numbered_skeleton(count: int) -> Skeleton:
    return Skeleton.from_dict({"joints": list(range(count))})


def get_default_skeleton(count: int, origin: str = "") -> Skeleton:
    """Return the most common skeleton of `count` keypoints, unless `origin`, a file or config name, names a dataset."""
    words = re.findall("[a-z0-9]+", origin.lower().replace("ap-10k", "ap10k"))
    matches = (
        skeleton
        for (word, keypoint_count), skeleton in _SKELETONS_BY_DATASET.items()
        if keypoint_count == count and word in words
    )
    # AI Challenger has another keypoint order.
    default = None if count == 14 and "aic" in words else _SKELETONS_BY_COUNT.get(count)
    return next(matches, default) or create_numbered_skeleton(count)


def load_skeleton(source: Skeleton | PathLike) -> Skeleton:
    """Return the skeleton that `source` gives: a `Skeleton`, a built-in name or a JSON file."""
    if isinstance(source, Skeleton):
        return source
    name = str(source).lower().replace("-", "").replace("cocowhole", "whole")
    if name in BUILT_IN_SKELETONS:
        return BUILT_IN_SKELETONS[name]
    if not as_path(source).exists():
        raise InputError(f"no skeleton is named {str(source)!r}; use {', '.join(BUILT_IN_SKELETONS)} or a JSON file")
    skeleton = Skeleton.from_dict(read_json(as_path(source)))
    flip_indices = skeleton.mirrored()
    for pair in skeleton.mirror_pairs:
        for index, partner in (pair, pair[::-1]):
            if flip_indices[index] != partner:
                raise InputError(f"{source} has {skeleton.joints[index]!r} in several mirror_pairs; expected one")
    return skeleton
