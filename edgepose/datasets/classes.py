"""Select the person classes of a label file."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Any, Mapping, Sequence

from edgepose.errors import InputError

_MAX_LISTED_CLASSES = 8


def select_classes(
    instances: Sequence[tuple[Any, bool]], names: Mapping[Any, object], requested: Sequence[str], source: Path
) -> tuple[set[Any], tuple[str, ...]]:
    """Return the class ids to keep, and notes on the selection.

    `instances` has each label's class id and whether it has keypoints. `requested` has class names or ids. If it is
    empty, select the class named "person", or else every class that has keypoints.
    """
    counts = Counter(key for key, _ in instances)
    keypoint_classes = {key for key, has_keypoints in instances if has_keypoints}

    def find_class_ids(name: str) -> set[Any]:
        return {key for key in (*counts, *names) if name.lower() in (str(key), str(names.get(key, key)).lower())}

    def format_counts(keys: Any) -> str:
        descriptions = [f"{counts[key]} of class {names.get(key, key)}" for key in counts if key in keys]
        return ", ".join(descriptions[:_MAX_LISTED_CLASSES]) + (
            " and more" if len(descriptions) > _MAX_LISTED_CLASSES else ""
        )

    for name in requested:
        if not find_class_ids(name):
            raise InputError(f"{source} has no class {name!r}; it has {format_counts(counts)}")
    selected = (
        set().union(*map(find_class_ids, requested))
        or find_class_ids("person") & keypoint_classes
        or keypoint_classes
        or set(counts)
    )
    notes = [f"excluded {format_counts(counts.keys() - selected)}"] if counts.keys() - selected else []
    if len(selected & keypoint_classes) > 1:
        notes.append(f"{format_counts(selected)} are taken as one class")
    if len(keypoint_classes) > 1 and not requested:
        notes.append("`classes` chooses among the classes")
    return selected, tuple(notes)
