"""The event options of `run` and `serve`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from edgepose.cli.options import Command

if TYPE_CHECKING:
    from edgepose.analytics.events import PoseEvent


def _join_values(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> str:
    return ",".join(values)


def add_event_options(command: Command) -> Command:
    """Add --events and --repetitions. Either can be repeated, and is passed as one comma-separated string."""
    events_option = click.option(
        "--events",
        multiple=True,
        callback=_join_values,
        metavar="KIND,...",
        help="Report events: fall, raised-hand, wave or tracks. It implies --track.",
    )
    repetitions_option = click.option(
        "--repetitions",
        multiple=True,
        callback=_join_values,
        metavar="ANGLE[:REST:PEAK],...",
        help="Count repetitions of an angle, such as left_knee. It implies --track.",
    )
    return events_option(repetitions_option(command))


def print_event(event: PoseEvent, source_name: str, use_stderr: bool) -> None:
    """Print one line for `event`, without breaking a progress bar."""
    from tqdm import tqdm

    details = " ".join(str(value) for value in (event.kind, event.side, event.angle, event.count) if value is not None)
    with tqdm.external_write_mode():
        click.echo(f"{source_name}: {event.timestamp:.1f} s: person {event.id}: {details}", err=use_stderr)
