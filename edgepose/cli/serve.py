"""`edgepose serve`."""

from __future__ import annotations

import functools
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import click

from edgepose._system.stopping import handle_stop_signals
from edgepose._system.watchdog import Watchdog
from edgepose.cli.event_options import add_event_options
from edgepose.cli.options import (
    PATH,
    add_estimator_options,
    add_rotation_options,
    add_tracker_options,
    pop_tracker_settings,
)
from edgepose.cli.outputs import check_outputs
from edgepose.errors import InputError

_DEFAULT_SPLIT_SECONDS = 600
_DEFAULT_MAX_BYTES = 2 * 10**9


@click.command()
@click.argument("sources", nargs=-1, required=True, metavar="SOURCE...")
@click.option("--name", "names", multiple=True, help="The name of a source. Repeat it per source, in order.")
@click.option("--host", default="127.0.0.1", show_default=True, help="Any address but loopback needs a token.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 selects a free port.")
@click.option("--token-file", type=PATH, help="A file with the token that clients must send. Or set EDGEPOSE_TOKEN.")
@click.option(
    "--allow-host", "hosts", multiple=True, metavar="NAME", help="Also accept this host name, such as a proxy's."
)
@add_estimator_options()
@click.option("--track/--no-track", default=True, help="Assign track ids. It is on by default.")
@add_tracker_options
@add_event_options
@click.option(
    "--record", type=PATH, metavar="DIRECTORY", help="Record video and poses: by default 2G, in files of 10m."
)
@click.option("--blur-faces", is_flag=True, help="Blur faces in the page and the recordings.")
@add_rotation_options
def serve(
    sources: tuple[str, ...],
    names: tuple[str, ...],
    host: str,
    port: int,
    token_file: Path | None,
    hosts: tuple[str, ...],
    track: bool,
    events: str,
    repetitions: str,
    record: Path | None,
    blur_faces: bool,
    split: float | None,
    max_size: int | None,
    **options: Any,
) -> None:
    """Process cameras, and serve a live page, poses as JSON, health and metrics over HTTP.

    A camera is 0, /dev/video0, csi://0 or an rtsp:// URL. A video or an image is played in a loop.
    """
    from edgepose.media.sinks.segments import RotatingRecorder
    from edgepose.runtime.estimator import PoseEstimator, format_missing_detector
    from edgepose.runtime.events import EventReporter
    from edgepose.runtime.streaming import stream_model
    from edgepose.serve.access import AccessPolicy, bind_socket, is_loopback, read_token
    from edgepose.serve.cameras import open_cameras, skip_non_finite_frames
    from edgepose.serve.recording import Recorder
    from edgepose.serve.server import Server
    from edgepose.tracking.tracker import Tracker

    if record is None and (split or max_size):
        raise InputError("--split and --max-size apply only to recordings; add --record DIRECTORY")
    check_outputs([record and record / "camera.mp4"], [])
    tracker_settings = pop_tracker_settings(options)
    tracker = (track or bool(tracker_settings)) and Tracker(**tracker_settings)  # creating one loads its kernels
    reporter = EventReporter(events, repetitions, is_live=True)
    if reporter.is_enabled and not track:
        raise InputError("--events and --repetitions need tracking; remove --no-track")
    token = read_token(token_file)
    source = open_cameras(sources, names)
    watchdog = Watchdog()
    # On a non-loopback address the device's host names are unknown, and the token controls access.
    access = AccessPolicy(token, [name.lower() for name in hosts] if hosts or is_loopback(host) else None)

    with ExitStack() as stack:
        listener = stack.enter_context(bind_socket(host, port, token))
        with watchdog.feed_during_startup():
            estimator = stack.enter_context(PoseEstimator(**options))
            estimator.load_detector()
            if estimator.needs_boxes:
                raise InputError(format_missing_detector(estimator.skeleton))
            reporter.check_skeleton(estimator.skeleton)
            source.stop = stack.enter_context(handle_stop_signals())
            server = stack.enter_context(closing(Server(listener, access, estimator, source)))
        source.heartbeat = functools.partial(server.send_heartbeat, watchdog.feed)
        sinks = [server.publish]
        if record is not None:
            recorder = Recorder(
                record,
                source,
                lambda: RotatingRecorder(split or _DEFAULT_SPLIT_SECONDS, max_size or _DEFAULT_MAX_BYTES),
            )
            sinks.append(stack.enter_context(closing(recorder)).record)

        address = f"[{host}]" if ":" in host else host
        click.echo(f"serving on http://{address}:{listener.getsockname()[1]}/ with {estimator.backend}", err=True)
        results = stream_model(
            source, estimator.model, track and tracker, estimator.threshold,
            lambda batch: skip_non_finite_frames(
                functools.partial(server.time_batch, batch), server.report_skipped_frame
            ),
            blur_faces=blur_faces,
        )  # fmt: skip
        for result in map(reporter.add_events, stack.enter_context(closing(results))):
            for sink in sinks:
                sink(result)
