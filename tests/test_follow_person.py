"""The person follower, through the real model."""

import runpy
from pathlib import Path

import pytest

from edgepose.media.sources.video_file import VideoFile

EXAMPLE_PATH = Path(__file__).parents[1] / "examples/follow_person.py"


@pytest.mark.slow
def test_the_follower_ignores_strangers_and_resumes_when_its_visitor_returns(data, capsys):
    video = VideoFile(data / "data/videos/room.mp4")
    # The first visitor, a stranger in black, one in the visitor's grey, and the first visitor again.
    parts = [(range(50, 204, 2), 0), (range(220, 260, 2), 0), (range(920, 970, 2), 0), (range(60, 110, 2), 100)]
    frames = ((frame.image, frame.time + delay) for indices, delay in parts for frame in video.iterate_frames(indices))
    runpy.run_path(str(EXAMPLE_PATH))["main"](frames)
    lines = iter(capsys.readouterr().out.splitlines())
    visit, stranger, similar_stranger, second_visit = ([next(lines) for _ in indices] for indices, _ in parts)
    assert set(stranger + similar_stranger) == {"stop"}
    for line in visit[20:60] + second_visit[-5:]:  # the visitor stands at the table, right of the centre
        _, track_id, _, turn_rate, _, speed, _, distance, _ = line.split()
        assert track_id == "1:" and float(turn_rate) < 0 < float(speed) and 1.8 < float(distance) < 3
