"""The examples run, the docs' links resolve, and their Python snippets run."""

import re
import runpy
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

from tests.support.people import create_standing_poses, write_video

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("c*/README.md"), *ROOT.glob("edgepose/*/*.md")]


@pytest.fixture
def video_path(tmp_path, person_frame):
    return str(write_video(tmp_path / "clip.mp4", [person_frame] * 3 + [person_frame * 0]))


def load_example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def test_webcam(video_path, monkeypatch):
    shown_frames = []
    monkeypatch.setattr(cv2, "imshow", lambda title, frame: shown_frames.append(frame))
    monkeypatch.setattr(cv2, "waitKey", lambda delay: ord("q") * (len(shown_frames) == 2))
    load_example("webcam")["main"](video_path)
    assert len(shown_frames) == 2 and (shown_frames[0] == (255, 200, 60)).all(2).any()


def test_follow_person_steers_towards_the_target_and_stops_without_one(video_path, capsys):
    load_example("follow_person")["main"](video_path)
    lines = capsys.readouterr().out.splitlines()
    assert [line[:16] for line in lines] == ["person 1: turn +"] * 3 + ["stop"]


def test_fall_alert_is_silent_without_a_fall(video_path, capsys):
    load_example("fall_alert")["main"](video_path)
    assert capsys.readouterr().out == ""


def test_joint_angles(video_path, capsys):
    script = load_example("joint_angles")
    poses = create_standing_poses((200, 200))
    script["main"](video_path)
    assert capsys.readouterr().out.count("person 1: {") == 3
    poses.keypoints[0, [5, 7, 9]] = np.array([(0, 0), (0, 9), (7, 9)])
    poses.keypoint_scores[0, 16] = 0
    angles = script["compute_angles"](poses[0])
    assert angles["left_elbow"] == 90 and angles["left_knee"] > 175 and "right_knee" not in angles


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve_and_snippets_run(page, video_path, tmp_path, sample_path, monkeypatch):
    text = page.read_text()
    assert [link for link in re.findall(r"\]\((?!http)([^)#]+)", text) if not (page.parent / link).exists()] == []
    if page.name == "end-to-end.md":  # its snippet needs a converted file, and has a test in tests/conversion
        return
    shutil.copy(sample_path, tmp_path / "photo.jpg")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})


@pytest.mark.slow
def test_fall_alert_fires_for_rotated_images_of_people(upright_people, tmp_path, capsys):
    angles = [0] * 8 + list(range(0, 90, 10)) + [90] * 20
    alerts = []
    for upright in upright_people:
        rotations = (cv2.getRotationMatrix2D((128, 128), -angle, 1) for angle in angles)
        frames = [
            cv2.warpAffine(upright, rotation, (256, 256), borderMode=cv2.BORDER_REPLICATE) for rotation in rotations
        ]
        load_example("fall_alert")["main"](write_video(tmp_path / "fall.avi", frames))
        alerts += capsys.readouterr().out.splitlines()[:1]
    # The fall begins at 0.8 s, and an alert is delayed by 1 s.
    assert len(alerts) >= 0.7 * len(upright_people) and all(1.8 < float(alert.split()[0]) < 3 for alert in alerts), (
        alerts
    )
