"""Interrupts a command at a known frame."""

import os
import signal

from edgepose import PoseEstimator


def interrupt_second_frame(monkeypatch):
    """Send this process SIGINT when a stream reaches frame index 1."""
    stream = PoseEstimator.stream

    def stream_with_interrupt(*arguments, **options):
        for result in stream(*arguments, **options):
            if result.index == 1:
                os.kill(os.getpid(), signal.SIGINT)
            yield result

    monkeypatch.setattr(PoseEstimator, "stream", stream_with_interrupt)
