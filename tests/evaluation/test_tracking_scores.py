"""`edgepose eval` on MOT-format labels."""

import json

import cv2
import pytest

pytest.importorskip("motmetrics")

from edgepose import Tracker
from edgepose.datasets.mot import read_track_boxes
from tests.support.people import write_video


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    return path


def create_track(track_id, frames, left=10, extra_columns=(1, -1, -1, -1)):
    return [(frame, track_id, left, 10, 30, 80, *extra_columns) for frame in frames]


@pytest.fixture
def score_rows(cli, tmp_path):
    def score(labels, predictions, *arguments, name="sequence"):
        labels_path = write_rows(tmp_path / name / "gt/gt.txt", labels)
        predictions_path = write_rows(tmp_path / "predictions.txt", predictions)
        command = ("eval", "--labels", labels_path, "--predictions", predictions_path, "--json", "-")
        return json.loads(cli.succeeds(*command, *arguments))["sequences"][name]

    return score


def test_scores_match_their_definitions(score_rows):
    labels = create_track(1, range(1, 11)) + create_track(2, [1], 300, (0, 7.5, 8, 0))
    predictions = create_track(5, range(1, 7)) + create_track(6, range(7, 10)) + create_track(7, [1, 11], 300)
    predictions += create_track(-1, [10, 10])
    expected = {"IDF1": 100 * 2 * 6 / (10 + 11), "MOTA": 60, "id_switches": 1, "false_positives": 2, "misses": 1}
    assert score_rows(labels, predictions) == pytest.approx(expected)
    assert score_rows(labels, []) == {"IDF1": 0, "MOTA": 0, "id_switches": 0, "false_positives": 0, "misses": 10}


@pytest.mark.parametrize(("shift", "expected_idf1"), [(10, 100), (10.1, 0)])
def test_a_match_needs_an_iou_of_one_half(score_rows, shift, expected_idf1):
    assert score_rows(create_track(1, [1]), create_track(1, [1], 10 + shift))["IDF1"] == expected_idf1


@pytest.mark.parametrize(("name", "expected_false_positives"), [("MOT17-02", 2), ("MOT20-01", 1)])
def test_only_pedestrians_count_and_distractors_are_neutral(score_rows, name, expected_false_positives):
    # The static person at 14 overlaps the hidden pedestrian at 10, whose prediction must still count.
    columns = {10: (1, 1, 0.0), 14: (0, 7, 1), 100: (0, 12, 1), 200: (1, 3, 1), 300: (0, 6, 1)}
    labels = [create_track(left, [1], left, extra_columns)[0] for left, extra_columns in columns.items()]
    predictions = [create_track(left, [1], left)[0] for left in (10, 100, 200, 300)]
    scores = score_rows(labels, predictions, name=name)
    assert (scores["misses"], scores["false_positives"]) == (0, expected_false_positives)


def test_cvat_class_names_select_the_people(score_rows, tmp_path):
    write_rows(tmp_path / "sequence/gt/labels.txt", [["dog"], ["person"]])
    labels = create_track(1, [1], 100, (1, 1, 1)) + create_track(2, [1], 10, (1, 2, 1))
    assert score_rows(labels, create_track(1, [1]))["IDF1"] == 100
    assert score_rows(labels, create_track(1, [1]), "--classes", "dog")["IDF1"] == 0


def test_a_directory_gives_each_sequence_and_the_mean(cli, tmp_path):
    for name, predicted_frames in (("a", [1, 2]), ("b", [1])):
        write_rows(tmp_path / "set/train" / name / "gt.txt", create_track(1, [1, 2]))
        write_rows(tmp_path / f"results/{name}.txt", create_track(1, predicted_frames))
    command = ("eval", "--labels", tmp_path / "set", "--predictions", tmp_path / "results")
    lines = cli.succeeds(*command, "--json", tmp_path / "scores.json").splitlines()
    expected_rows = [["train/a", "100.00", "100.00"], ["train/b", "66.67", "50.00"], ["mean", "83.33", "75.00"]]
    assert [line.split()[:3] for line in lines[1:]] == expected_rows
    assert json.loads((tmp_path / "scores.json").read_text())["MOTA"] == 75
    assert "b.txt" in cli.refused(*command, "--json", tmp_path / "results/b.txt")


@pytest.mark.parametrize(
    "text",
    [
        "1,2,11,21,30.5,40",
        "\ufeffframe,id,x,y,w,h\r\n\r\n1, 2, 11, 21, 30.5, 40,\r\n,,,,,\r\n",
        "1;2;11;21;30,5;40;1",
        '"1"\t"2"\t11\t21\t30.5\t40',
        "# labels\n1.0  2.0e0 11 21 30.5 40 1 -1 -1 -1",
    ],
)
def test_spellings_of_a_row_give_the_same_box_from_zero(tmp_path, text):
    (tmp_path / "gt.txt").write_bytes(text.encode())
    labels = read_track_boxes(tmp_path / "gt.txt")
    assert (labels.frames.tolist(), labels.ids.tolist(), labels.boxes.tolist()) == ([1], [2], [[10, 20, 30.5, 40]])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0,1,1,1,9,9", "count frames from 1"),
        ("1,1,1,1,9,9\n1,1,5,5,9,9", "line 2: id 1 is already in frame 1"),
        ("frame,id,x1,y1,x2,y2\n1,1,1,1,9,9", "line 1: column 1 is 'frame'"),
        ("1,1,1,1,9,9,1,4.5,5.5,", "column 8 of 9 is the class"),
        ("1,1,1,1,9", "has 5 columns"),
        ("1,1,,1,9,9", "column 3 is ''"),
        ("1,1,1,nan,9,9", "column 4 is 'nan'"),
        ("1,1,1,1,-9,9", "-9x9"),
        ("1,-1,1,1,9,9", "none of the 1 boxes"),
        ("1,1,1,1,9,9", "0 videos"),
    ],
)
def test_bad_labels_are_refused(cli, tmp_path, text, expected):
    (tmp_path / "gt.txt").write_text(text)
    assert expected in cli.refused("eval", "--labels", tmp_path)


def test_options_of_other_metrics_are_refused(cli, tmp_path):
    assert "has no gt.txt" in cli.refused("eval", "--labels", tmp_path)
    labels_path = write_rows(tmp_path / "gt.txt", create_track(1, [1]))
    assert "--flip" in cli.refused("eval", "--labels", labels_path, "--flip")
    assert "--metric pck" in cli.refused("eval", "--labels", labels_path, "--metric", "pck")
    assert "runs no model" in cli.refused("eval", "--labels", labels_path, "--predictions", labels_path, "--beta", 0)
    assert "only to MOT labels" in cli.refused("eval", "--labels", tmp_path / "labels.json", "--max-age", 1)


def test_the_model_is_scored_on_a_video_and_on_images(cli, tmp_path, estimator, person_frame, monkeypatch):
    frames = [person_frame, person_frame, person_frame * 0]
    left, top, right, bottom = estimator(person_frame).boxes[0]
    rows = [(frame, 4, left + 1, top + 1, right - left, bottom - top, 1, 1, 1) for frame in (1, 2)]
    write_rows(tmp_path / "video/gt.txt", rows)
    write_video(tmp_path / "video/video.mp4", frames, rate=10)
    write_rows(tmp_path / "images/gt/gt.txt", rows)
    (tmp_path / "images/img1").mkdir()
    for number, frame in enumerate(frames, 1):
        cv2.imwrite(str(tmp_path / f"images/img1/{number:06}.jpg"), frame)
    (tmp_path / "images/seqinfo.ini").write_text("[Sequence]\nimDir=img1\nframeRate=4\nseqLength=3\n")
    timestamps = []
    update = Tracker.update

    def record_update(tracker, poses, timestamp, **options):
        timestamps.append(timestamp)
        return update(tracker, poses, timestamp, **options)

    monkeypatch.setattr(Tracker, "update", record_update)
    command = ("eval", "--backend", "onnxruntime", "--json", "-", "--labels")
    report = json.loads(cli.succeeds(*command, tmp_path))
    assert {name: scores["IDF1"] for name, scores in report["sequences"].items()} == {"images": 100, "video": 100}
    assert timestamps == pytest.approx([0, 0.25, 0.5, 0, 0.1, 0.2])

    (tmp_path / "images/img1/000001.jpg").unlink()
    assert "seqLength in seqinfo.ini is 3" in cli.refused(*command, tmp_path)
    write_rows(tmp_path / "video/gt.txt", create_track(1, [4]))
    assert "labels frame 4" in cli.refused(*command, tmp_path / "video")
