"""Options and output that several commands share."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, Mapping, TypeVar

import click

from edgepose._system.files import write_bytes
from edgepose._system.output_kinds import REPORT
from edgepose.cli.outputs import STDOUT, LocalPath, OutputPath
from edgepose.runtime.options import ESTIMATOR_OPTIONS, TRACKER_OPTIONS

Command = TypeVar("Command", bound=Callable[..., Any])


PATH = LocalPath()

json_option = click.option(
    "--json", "json_path", type=OutputPath(REPORT), metavar="OUT|-", help="Write the result as JSON; - is stdout."
)
images_option = click.option("--images", type=PATH, help="The image directory, if it is not next to the labels.")
classes_option = click.option(
    "--classes",
    callback=lambda context, option, text: tuple(name.strip() for name in text.split(",")) if text else (),
    metavar="NAME,...",
    help="The labels' classes to use, by name or id. The default is person, or else all with keypoints.",
)


def add_estimator_options(*excluded_names: str) -> Callable[[Command], Command]:
    """Return a decorator that adds the `PoseEstimator` options, except for `excluded_names`.

    An omitted option keeps the estimator's default.
    """

    def decorate(command: Command) -> Command:
        for name, option in reversed(ESTIMATOR_OPTIONS.items()):
            if name not in excluded_names:
                flag = f"--{name.replace('_', '-')}"
                default = "auto" if option.metavar.startswith("auto") else None
                command = click.option(
                    flag, type=option.kind, default=default, metavar=option.metavar, help=option.help
                )(command)
        return command

    return decorate


def add_tracker_options(command: Command) -> Command:
    """Add the `Tracker` options to `command`, which reads them with `pop_tracker_settings`."""
    for name, option in reversed(TRACKER_OPTIONS.items()):
        flag = name.replace("_", "-")
        declaration = f"--{flag}/--no-{flag}" if option.kind is bool else f"--{flag}"
        command = click.option(
            declaration, type=option.kind, default=None, metavar=option.metavar or None, help=option.help
        )(command)
    return command


def pop_tracker_settings(options: dict[str, Any]) -> dict[str, Any]:
    """Remove the `Tracker` options from `options`, and return those that were given."""
    settings = {name: options.pop(name) for name in TRACKER_OPTIONS}
    return {name: value for name, value in settings.items() if value is not None}


class _QuantityType(click.ParamType):  # type: ignore[type-arg]
    """Parses a number with a unit suffix into an integer count of the smallest unit."""

    def __init__(self, name: str, units: Mapping[str, int], minimum: str) -> None:
        self.name = name
        self._units = units
        self._minimum = minimum

    def _parse_quantity(self, text: str) -> float:
        match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([a-z]*)", text.lower())
        return float(match[1]) * self._units.get(match[2], 0) if match else 0

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        quantity = self._parse_quantity(str(value))
        if quantity < self._parse_quantity(self._minimum):
            self.fail(f"must be a {self.name} of {self._minimum} or more, got {value!r}; see --help", param, ctx)
        return round(quantity)


def add_rotation_options(command: Command) -> Command:
    duration = _QuantityType("duration", {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}, "1s")
    units = {prefix + suffix: 1000**power for power, prefix in enumerate(["", *"kmgt"]) for suffix in ("", "b")}
    split_option = click.option(
        "--split", type=duration, help="Start a new file at this interval, such as 30s, 10m or 1h."
    )
    max_size_help = "Delete the oldest files to keep the total size within this limit, such as 500M or 20G."
    return split_option(
        click.option("--max-size", type=_QuantityType("size", units, "1M"), help=max_size_help)(command)
    )


def list_model_inputs(options: Mapping[str, Any]) -> list[Path]:
    """Return every file that loading the models in `options` reads."""
    from edgepose.model_files.paths import list_model_files, resolve_model_path

    model_names = [options[name] for name, option in ESTIMATOR_OPTIONS.items() if option.is_path and options.get(name)]
    return [path for model_name in (None, *model_names) for path in list_model_files(resolve_model_path(model_name))]


def list_media_inputs(paths: Iterable[Path | None], image_directory: Path | None = None) -> Iterator[Path]:
    """Yield every file that `paths` (directories, videos or label files) refer to."""
    from edgepose.datasets.formats import LABEL_SUFFIXES, read_labels
    from edgepose.media.images.reading import list_directory

    for path in filter(None, paths):
        if path.suffix.lower() in LABEL_SUFFIXES:
            yield from read_labels(path, image_directory).files
        else:
            yield from list_directory(path)[0] if path.is_dir() else [path]


def write_report(result: Mapping[str, Any], lines: Iterable[str], json_path: Path | None) -> None:
    """Write `result` to `json_path`, and print `lines` unless the JSON goes to stdout."""
    text = json.dumps(result, indent=1)
    if json_path not in (None, STDOUT) and json_path is not None:
        write_bytes(json_path, f"{text}\n".encode())
    click.echo(text if json_path == STDOUT else "\n".join(lines))
