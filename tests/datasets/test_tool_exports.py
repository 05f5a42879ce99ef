"""Labels laid out as CVAT, Label Studio and Roboflow export them."""

import json

import cv2
import numpy as np
import pytest
import yaml

from edgepose import InputError
from edgepose.core.skeletons import COCO17
from edgepose.datasets.formats import read_labels
from edgepose.datasets.results import read_boxes
from tests.support.people import build_coco_document, create_standing_poses

KEYPOINTS = create_standing_poses((150, 200), (450, 200)).keypoints
IMAGE_SIZE = (400, 600)
NAMES = list(COCO17.joints)
COCO_FLIP = list(COCO17.mirrored())
OTHER_FLIP = [0, 2, 1, 4, 3, 6, 5, 8, 7, 11, 12, 9, 10, 15, 16, 13, 14]


def write_image(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(path), np.zeros((*IMAGE_SIZE, 3), np.uint8))
    return path


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def write_yolo_rows(path, suffix=""):
    rows = [" ".join(f"{x / 600:.6f} {y / 400:.6f} 2" for x, y in points) for points in KEYPOINTS]
    write_text(path, "".join(f"0 .5 .5 .2 .5 {row}{suffix}\n" for row in rows))


def write_roboflow_yolo(directory, **settings):
    for subset in ("train", "valid"):
        write_image(directory / subset / "images/a.png")
        write_yolo_rows(directory / subset / "labels/a.txt")
    defaults = {"train": "../train/images", "val": "../valid/images", "kpt_shape": [17, 3], "names": ["person"]}
    return write_text(directory / "data.yaml", yaml.safe_dump({**defaults, **settings}, sort_keys=False))


def write_cvat_yolo(directory, subset="train", suffix=""):
    write_yolo_rows(directory / f"labels/{subset}/a.txt", suffix)
    write_text(directory / f"{subset}.txt", f"data/images/{subset}/a.png\n")
    settings = {"path": ".", subset: f"{subset}.txt", "kpt_shape": [17, 3], "names": {0: "person"}}
    return write_text(directory / "data.yaml", yaml.safe_dump(settings))


def create_document(order=range(17), names=NAMES, file_name="a.png"):
    document = build_coco_document({file_name: (IMAGE_SIZE, KEYPOINTS[:, order])})
    document["categories"][0]["keypoints"] = [names[index] for index in order]
    return document


def read_document(path, document, **options):
    return read_labels(write_text(path, json.dumps(document)), **options)


def assert_keypoints(labels, expected=KEYPOINTS):
    people = labels.remap_to_skeleton(COCO17, "the model").images[0].scored_people
    np.testing.assert_allclose([person.joints[:, :2] for person in people], expected, atol=0.01)


@pytest.mark.parametrize(
    ("listed_id", "used_id"), [(1, "1"), ("1", 1), (1, "1.0"), (1.0, "01"), (1, None), (1, 0), ([1], [1]), ("a", "a")]
)
def test_category_ids_of_any_type_keep_the_keypoint_names(tmp_path, listed_id, used_id):
    document = create_document(np.argsort(NAMES))
    document["categories"][0]["id"] = listed_id
    for annotation in document["annotations"]:
        annotation.update(category_id=used_id, image_id="1.0" if used_id == "1.0" else 1)
    assert_keypoints(read_document(tmp_path / "labels.json", document))


def test_ambiguous_unlisted_category_id_is_rejected(tmp_path):
    document = create_document()
    document["categories"] = [{"id": 2, "keypoints": NAMES}, {"id": 3, "keypoints": sorted(NAMES)}]
    with pytest.raises(InputError, match="category_id 1; expected one of 2, 3"):
        read_document(tmp_path / "labels.json", document)


def test_detections_may_have_text_category_ids(tmp_path):
    entries = [{"image_id": 1, "category_id": "1", "bbox": [0, 0, 5, 5], "score": 1}]
    assert len(read_boxes(write_text(tmp_path / "boxes.json", json.dumps(entries)))["1"]) == 1


@pytest.mark.parametrize(
    "template",
    [
        "{side}{Part}", "{Side}{Part}", "{S}{Part}", "{s}_{part}", "{part}_{side}", "{Part} ({S})", "{part}.{S}",
        "{side}{part}", "{s}{part}", "{PART}_{SIDE}", "{Part}{S}", "{index}-{side}-{part}",
    ],
)  # fmt: skip
def test_keypoint_names_match_in_any_spelling(tmp_path, template):
    names = []
    for index, name in enumerate(NAMES):
        side, _, part = name.rpartition("_")
        words = {"side": side, "s": side[:1], "part": part}
        cased = {case(key): case(word) for key, word in words.items() for case in (str.lower, str.title, str.upper)}
        names.append(template.format(index=index, **cased))
    assert_keypoints(read_document(tmp_path / "labels.json", create_document(np.argsort(names), names)))


def test_custom_keypoints_get_flip_pairs_from_their_names(tmp_path):
    names = ["LPaw", "RPaw", "wing.L", "wing.R", "rear", "heel", *"abcdefghilr"]
    labels = read_document(tmp_path / "labels.json", create_document(names=names))
    assert labels.skeleton.mirror_pairs == ((0, 1), (2, 3))


@pytest.mark.parametrize(
    "flip_map",
    [
        OTHER_FLIP,
        [index + 1 for index in OTHER_FLIP],
        [f"{index}.0" for index in OTHER_FLIP],
        [[index, partner] for index, partner in enumerate(OTHER_FLIP) if index < partner],
        dict(enumerate(OTHER_FLIP)),
    ],
)
def test_flip_map_forms(tmp_path, flip_map):
    assert list(read_labels(write_roboflow_yolo(tmp_path, flip_idx=flip_map)).skeleton.mirrored()) == OTHER_FLIP


@pytest.mark.parametrize("names", [None, NAMES, {"person": NAMES}, dict(enumerate(NAMES))])
def test_an_identity_flip_map_keeps_the_known_pairs(tmp_path, names):
    assert read_labels(write_roboflow_yolo(tmp_path, flip_idx=[*range(17)], kpt_names=names)).skeleton == COCO17


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"flip_idx": COCO_FLIP[:15]}, "flip_idx has 15 entries; expected 17"),
        ({"flip_idx": [*COCO_FLIP[:16], 40]}, "flip_idx has 40; expected a keypoint index from 0 to 16"),
        ({"flip_idx": [-1, *COCO_FLIP[1:]]}, "flip_idx has -1"),
        ({"flip_idx": [1, 2, 0, *COCO_FLIP[3:]]}, "pairs keypoint 1 with both 0 and 2"),
        ({"flip_idx": OTHER_FLIP, "kpt_names": NAMES}, "maps 'left_wrist' to 'left_hip'"),
        ({"kpt_names": NAMES[:5]}, "kpt_names has 5 names; expected 17"),
        ({"kpt_names": ["Left Eye", *NAMES[1:]]}, "several keypoints are named 'left_eye'"),
    ],
)
def test_invalid_flip_maps_and_names_are_rejected(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        read_labels(write_roboflow_yolo(tmp_path, **settings))


def test_kpt_names_are_those_of_the_selected_class(tmp_path):
    settings = write_roboflow_yolo(tmp_path, names=["person", "dog"], kpt_names={1: sorted(NAMES), 0: NAMES})
    assert_keypoints(read_labels(settings))


@pytest.mark.slow
def test_eval_rejects_unnamed_keypoints_in_another_order(cli, tmp_path):
    message = cli.refused("eval", "--labels", write_roboflow_yolo(tmp_path, flip_idx=OTHER_FLIP))
    assert "another order" in message and "flip_idx" in message


@pytest.mark.parametrize(("order", "is_reported"), [(range(17), False), (COCO_FLIP, True), (np.argsort(NAMES), True)])
def test_eval_reports_misordered_keypoints(cli, tmp_path, order, is_reported):
    people = create_standing_poses((100, 200), (300, 200), (500, 200))
    labels = write_text(
        tmp_path / "l.json", json.dumps(build_coco_document({"a": (IMAGE_SIZE, people.keypoints[:, order])}))
    )
    predictions = write_text(tmp_path / "results.json", json.dumps(people.to_coco(1)))
    result = cli("eval", "--labels", labels, "--predictions", predictions)
    assert result.status == 0 and ("another order" in result.err) == is_reported


@pytest.mark.parametrize(("flip_map", "first_name"), [(OTHER_FLIP, "0"), (COCO_FLIP, "nose")])
def test_training_keeps_the_labels_flip_pairs(tmp_path, flip_map, first_name):
    pytest.importorskip("torch")
    from edgepose.training.start import NetworkOptions

    labels = read_labels(write_roboflow_yolo(tmp_path, flip_idx=flip_map))
    for part in NetworkOptions().build(labels.skeleton, None).parts:
        skeleton = labels.remap_to_skeleton(part.spec.skeleton, "the network").skeleton
        assert (list(skeleton.mirrored()), skeleton.joints[0]) == (flip_map, first_name)


@pytest.mark.slow
def test_training_matches_weights_in_any_spelling():
    torch = pytest.importorskip("torch")
    from edgepose import Skeleton
    from edgepose.training.start import NetworkOptions

    skeleton = Skeleton.from_dict({"joints": [name.title().replace("_", "") for name in NAMES]})
    actual = NetworkOptions().build(skeleton, None).refiner.network.state_dict()
    expected = NetworkOptions().build(COCO17, None).refiner.network.state_dict()
    assert all(torch.equal(actual[name], expected[name]) for name in expected)


@pytest.mark.parametrize(
    ("subset", "split", "suffix"),
    [("train", "val", ""), ("Train", "train", " 7"), ("Validation", "val", ""), ("default", "train", "")],
)
def test_cvat_yolo_export(tmp_path, subset, split, suffix):
    write_image(tmp_path / f"images/{subset}/a.png")
    assert_keypoints(read_labels(write_cvat_yolo(tmp_path, subset, suffix), split=split))


def test_a_validation_subset_is_never_trained_on(tmp_path):
    with pytest.raises(InputError, match="its subsets: Validation"):
        read_labels(write_cvat_yolo(tmp_path, "Validation"), split="train")


def test_cvat_yolo_export_without_images(tmp_path):
    settings = write_cvat_yolo(tmp_path / "export")
    with pytest.raises(InputError, match="`images`"):
        read_labels(settings)
    assert_keypoints(read_labels(settings, write_image(tmp_path / "frames/a.png").parent))


def test_cvat_coco_export_finds_its_subset_directory(tmp_path):
    image = write_image(tmp_path / "images/day_one/a.png")
    labels = read_document(tmp_path / "annotations/person_keypoints_day_one.json", create_document())
    assert labels.images[0].path == image


def test_roboflow_coco_export(tmp_path):
    image = write_image(tmp_path / "train/a.png")
    (tmp_path / "images").mkdir()
    document = create_document(np.argsort(NAMES))
    document["categories"][0]["name"] = "person"
    document["categories"].insert(0, {"id": 0, "name": "person", "supercategory": "none"})
    labels = read_document(tmp_path / "train/_annotations.coco.json", document, classes=["person"])
    assert labels.images[0].path == image
    assert_keypoints(labels)


def create_label_studio_document(class_name="person", file_name="images/a b.png"):
    """Return two people's boxes and a car's, with the one set of keypoints that Label Studio writes per image."""
    document = create_document(file_name=file_name)
    boxes = [{"image_id": 1, "category_id": 0, "bbox": entry["bbox"]} for entry in document["annotations"]]
    car = {"image_id": 1, "category_id": 1, "bbox": [0, 0, 600, 400]}
    document["annotations"] = [car, *boxes, {**document["annotations"][1], "category_id": 2}]
    names = [class_name, "car", "default"]
    document["categories"] = [{"id": index, "name": name} for index, name in enumerate(names)]
    document["categories"][2]["keypoints"] = NAMES
    return document


@pytest.mark.parametrize(
    ("class_name", "classes"), [("person", []), ("Player", []), ("person", ["person"]), ("person", ["default"])]
)
def test_label_studio_boxes_without_keypoints_are_ignored_people(tmp_path, class_name, classes):
    labels = read_document(tmp_path / "result.json", create_label_studio_document(class_name), classes=classes)
    assert [person.scored for person in labels.images[0].people] == [False, True]
    assert "excluded 1 of class car;" in labels.format_summary() and "YOLO export" in labels.format_summary()
    assert_keypoints(labels, KEYPOINTS[1:])


def test_separate_boxes_are_joined_when_numbers_are_text(tmp_path):
    document = create_label_studio_document()
    for annotation in document["annotations"]:
        annotation["iscrowd"] = 0
    document = json.loads(json.dumps(document), parse_int=str, parse_float=str)
    labels = read_document(tmp_path / "result.json", document)
    assert [person.scored for person in labels.images[0].people] == [False, True]


def test_label_studio_keypoints_of_another_person_are_unlabelled(tmp_path):
    document = create_label_studio_document()
    document["annotations"][-1]["keypoints"][:2] = KEYPOINTS[0, 0].tolist()
    (person,) = read_document(tmp_path / "result.json", document).images[0].scored_people
    assert person.labelled.tolist() == [False] + [True] * 16


@pytest.mark.parametrize(
    "file_name",
    ["images/a b.png", "../../media/upload/1/a b.png", "s3://bucket/a%20b.png", "/data/local-files/?d=set/a%20b.png"],
)
def test_label_studio_image_paths(tmp_path, file_name):
    image = write_image(tmp_path / "images/a b.png")
    labels = read_document(tmp_path / "result.json", create_label_studio_document(file_name=file_name))
    assert labels.images[0].path == image


@pytest.mark.parametrize("image_directory", ["export/images", "frames"])
def test_label_studio_yolo_export(tmp_path, image_directory):
    (tmp_path / "export/images").mkdir(parents=True)
    write_image(tmp_path / image_directory / "a.png")
    write_yolo_rows(tmp_path / "export/labels/a.txt")
    notes = {"categories": [{"id": 0, "name": "person", "keypoints": NAMES}], "info": {}}
    option = tmp_path / "frames" if image_directory == "frames" else None
    assert_keypoints(read_document(tmp_path / "export/notes.json", notes, image_directory=option, split="val"))


@pytest.mark.parametrize(
    ("name", "text", "hint"),
    [("annotations.xml", "<annotations/>", "COCO Keypoints"), ("tasks.json", '[{"annotations": []}]', "notes.json")],
)
def test_native_formats_get_export_hint(tmp_path, name, text, hint):
    with pytest.raises(InputError, match=hint):
        read_labels(write_text(tmp_path / name, text))


@pytest.mark.parametrize(
    ("name", "scored_count", "ignored_count"),
    [("label-studio-coco/result.json", 4, 2), ("cvat-yolo-data-prefix/data.yaml", 6, 0)],
)
def test_sample_exports(data, name, scored_count, ignored_count):
    labels = read_labels(data / "inputs/labels" / name, split="val")
    labels.require_images()
    scored = [person.scored for image in labels.images for person in image.people]
    assert (scored.count(True), scored.count(False)) == (scored_count, ignored_count)
