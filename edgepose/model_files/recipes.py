"""Recipe files: `[convert]` holds a device's conversion options, and `[model]` describes a third-party network."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Iterable, Mapping

from edgepose._system.files import PathLike, as_path, read_bytes
from edgepose.errors import InputError
from edgepose.model_files.paths import RECIPES_DIRECTORY

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_NUMBER = (int, float)
_FIELD_TYPES: Mapping[str, Mapping[str, Any]] = {
    "convert": {
        "precision": str, "size": (str, int), "stages": int, "batch": int, "dla": int, "workspace": int,
        "tolerance": _NUMBER,
    },
    "model": {
        "decoder": str, "refinement": str, "skeleton": str, "size": (str, int), "color": str, "mean": list,
        "std": list, "pad_value": int, "box_padding": _NUMBER, "threshold": _NUMBER, "interpolation": str,
        "letterbox_align": str, "letterbox_margin": int, "candidate_threshold": _NUMBER, "nms_iou": _NUMBER,
        "cell_origin": _NUMBER, "outputs": list, "classes": list,
    },
}  # fmt: skip
_ITEM_TYPES: Mapping[str, tuple[type, ...]] = {"outputs": (str, int), "classes": (str,)}  # other lists hold numbers


@dataclass(frozen=True)
class ConversionRecipe:
    convert: dict[str, Any] = field(default_factory=dict)
    model: dict[str, Any] = field(default_factory=dict)


def read_recipes(paths: PathLike | Iterable[PathLike] | None) -> ConversionRecipe:
    """Merge the recipes in `paths`, each a file or a built-in name. Later values override earlier ones."""
    recipe = ConversionRecipe()
    for path in [paths] if isinstance(paths, (str, Path)) else paths or ():  # type: ignore[union-attr]
        for section, values in _read_recipe(resolve_recipe_path(path)).items():
            getattr(recipe, section).update(values)
    return recipe


def resolve_recipe_path(recipe: PathLike) -> Path:
    path = as_path(recipe)
    built_in_paths = {file.stem: file for file in sorted(RECIPES_DIRECTORY.glob("*.toml"))}
    if not path.is_file() and str(path) in built_in_paths:
        return built_in_paths[str(path)]
    if not path.exists():
        raise InputError(f"there is no recipe {str(path)!r}; give a TOML file, or one of {', '.join(built_in_paths)}")
    return path


def list_built_in_recipes(decoder: str) -> list[str]:
    """Return the names of the built-in recipes that set `decoder`."""
    paths = sorted(RECIPES_DIRECTORY.glob("*.toml"))
    return [path.stem for path in paths if _read_recipe(path).get("model", {}).get("decoder") == decoder]


def _read_recipe(path: Path) -> dict[str, Any]:
    try:
        document: dict[str, Any] = tomllib.loads(read_bytes(path).decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a TOML recipe in UTF-8 ({error})") from error
    for section, values in document.items():
        if section not in _FIELD_TYPES or not isinstance(values, dict):
            raise InputError(f"{path} has {section!r}; a recipe holds the tables [convert] and [model]")
        for name, value in values.items():
            if name not in _FIELD_TYPES[section]:
                raise InputError(f"{path}: [{section}] has no {name!r}; use {', '.join(_FIELD_TYPES[section])}")
            items = value if isinstance(value, list) else []
            item_types = _ITEM_TYPES.get(name, _NUMBER)
            well_typed = isinstance(value, _FIELD_TYPES[section][name]) and all(
                type(item) in item_types for item in items
            )
            if isinstance(value, bool) or value == [] or not well_typed:
                raise InputError(f"{path}: {name} = {value!r} is the wrong kind of value; see docs/convert.md")
    skeleton = document.get("model", {}).get("skeleton", "")
    if skeleton.endswith(".json"):
        document["model"]["skeleton"] = str(path.parent / skeleton)
    return document


def check_description(description: Mapping[str, Any]) -> None:
    """Raise `InputError` if `description`, given as keyword arguments, has a key that `[model]` does not accept."""
    for name in description.keys() - _FIELD_TYPES["model"].keys():
        raise InputError(f"{name} does not apply to another project's model; use {', '.join(_FIELD_TYPES['model'])}")


def reject_description(description: Mapping[str, Any], path: Path) -> None:
    if description:
        raise InputError(f"{path} already has edgepose metadata; remove {', '.join(description)}")


def check_recipe_has_model(name: str, model: PathLike | None, recipe: PathLike | None) -> None:
    """Raise `InputError` if there is a `recipe` but no `model`. `name` is the model's parameter, such as "hands"."""
    if recipe is not None and model is None:
        raise InputError(f"`{name}_recipe` is set, but there is no {name} model; add `{name}`, or remove it")
