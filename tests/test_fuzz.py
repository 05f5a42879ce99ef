"""Seeded fuzzing of our parsers: each must return or raise `EdgePoseError`, within CPU time and memory limits."""

import copy
import json
import math
import os
import random
import resource
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest

from edgepose import EdgePoseError, ModelSpec
from edgepose.calibration.table import ScaleTable
from edgepose.core.skeletons import COCO17, load_skeleton
from edgepose.datasets.formats import read_labels
from edgepose.datasets.results import read_boxes, read_predictions
from edgepose.model_files.engine_file import Engine, load_engines, save_engines
from edgepose.model_files.recipes import read_recipes
from edgepose.model_files.tensors import NetworkTensors, TensorInfo
from tests.support.people import build_coco_document, create_standing_poses, write_yolo_dataset

CASE_COUNT = int(os.environ.get("EDGEPOSE_FUZZ_CASES", 150))
MAX_CPU_SECONDS = 5
MAX_EXTRA_BYTES = 1 << 30
EDGE_CASE_VALUES = [
    None, True, 0, -1, 0.5, 10**9, 10**400, 1e308, math.inf, math.nan, "", "x", "1", "\0", "²", "\udc80", "a" * 5000,
    [], [[]], [0], [None] * 3, [10**9, 3], ["a", "b"], {}, {"a": 1}, {"id": []},
]  # fmt: skip
EDGE_CASE_BYTES = [
    b"",
    b"\0",
    b"\xff",
    b"-",
    b"9" * 12,
    b"e999",
    b" nan ",
    b"[" * 600,
    b'"',
    b"\n",
    b"&a",
    b"*a",
    b"!!set",
]


def mutate_value(document, rng):
    parent = {0: copy.deepcopy(document)}
    key = 0
    root = parent
    while parent[key] and isinstance(parent[key], (dict, list)) and rng.random() < 0.93:
        parent = parent[key]
        key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
    if parent is not root and rng.random() < 0.15:
        del parent[key]
    else:
        parent[key] = rng.choice(EDGE_CASE_VALUES)
    return root[0]


def mutate_bytes(data, rng):
    start = rng.randrange(len(data))
    return data[:start] + rng.choice(EDGE_CASE_BYTES) + data[start + rng.choice([0, 1, 4, len(data)]) :]


def encode_json(document):
    return json.dumps(document).encode()


def encode_toml(document):
    lines = []
    for name, table in document.items() if isinstance(document, dict) else ():
        lines += [f"[{name}]", *(f"{k} = {json.dumps(v)}" for k, v in table.items())] if isinstance(table, dict) else []
    return "\n".join(lines).replace("Infinity", "inf").replace("NaN", "nan").encode()


@contextmanager
def limit_resources():
    def fail_on_timeout(*arguments):
        pytest.fail(f"parsing took more than {MAX_CPU_SECONDS} CPU seconds")

    limits = resource.getrlimit(resource.RLIMIT_AS)
    handler = signal.signal(signal.SIGPROF, fail_on_timeout)
    used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used_bytes + MAX_EXTRA_BYTES, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_AS, limits)


def fuzz_parser(path, document, parse, encode=encode_json, case_count=CASE_COUNT):
    """Call `parse` on `case_count` mutations of `document`, which is a valid file's content or its bytes."""
    valid_bytes = document if isinstance(document, bytes) else encode(document)
    failures = {}
    path.write_bytes(valid_bytes)
    parse(path)
    for seed in range(case_count):
        rng = random.Random(seed)
        mutates_bytes = valid_bytes is document or seed % 4 == 0
        path.write_bytes(mutate_bytes(valid_bytes, rng) if mutates_bytes else encode(mutate_value(document, rng)))
        try:
            with limit_resources(), suppress(EdgePoseError):
                parse(path)
        except Exception as error:
            failures.setdefault(repr(error)[:150], seed)
    assert not failures, failures


def test_specs_and_skeletons(tmp_path):
    spec = ModelSpec().to_dict()
    fuzz_parser(
        tmp_path / "a.json", spec, lambda path: ModelSpec.from_stored(path.read_text("latin-1"), path).input_shapes()
    )
    fuzz_parser(tmp_path / "a.json", COCO17.to_dict(), load_skeleton)
    fuzz_parser(tmp_path / "a.json", {"joints": list(COCO17.joints[:9])}, load_skeleton)


def test_recipes(tmp_path):
    model = {"decoder": "heatmap", "size": "256x192", "mean": [0, 0, 0], "threshold": 0.2, "skeleton": "a.json"}
    fuzz_parser(
        tmp_path / "a.toml", {"model": model, "convert": {"batch": 4, "tolerance": 1.5}}, read_recipes, encode_toml
    )


def test_scale_tables(tmp_path):
    table = ScaleTable("a", "b", "c", 3, {"x": 0.1}, {"x": [1.0, 2.0]}, {"x": [0.0]}, ["y"], 1.0, ["z"], {"z": 0.1})
    fuzz_parser(tmp_path / "a.json", json.loads(table.to_json()), lambda path: ScaleTable.load(path).to_json())


def test_engine_descriptions(tmp_path):
    tensor = TensorInfo("a", "uint8", "NHWC", (1, 2), (1, 3), (1, 4))
    engine = Engine(b"ftrt", ModelSpec(), ["a"], ["b"], "10.3", "Orin", tensors=NetworkTensors([tensor], [tensor]))
    save_engines([engine] * 2, tmp_path / "a.engine")
    description = tmp_path / "a.engine.json"
    fuzz_parser(description, json.loads(description.read_text()), lambda path: load_engines(tmp_path / "a.engine"))


def load_and_validate_labels(path):
    labels = read_labels(path)
    labels.require_people()
    labels.format_summary()
    labels.remap_to_skeleton(COCO17 if len(labels.skeleton) == 17 else labels.skeleton, "the model").require_images()


def test_coco_and_mpii_labels_and_results(tmp_path):
    (tmp_path / "a.png").touch()
    coco = build_coco_document({"a.png": ((400, 600), create_standing_poses((150, 200)).keypoints)})
    coco["categories"][0].update(name="person", skeleton=[[1, 2], [2, 3]])
    fuzz_parser(tmp_path / "a.json", coco, load_and_validate_labels)
    person = {"joints": np.ones((16, 2)).tolist(), "joints_vis": [1] * 16, "center": [9, 9], "scale": 1.5}
    fuzz_parser(tmp_path / "a.json", [{**person, "image": "a.png"}], load_and_validate_labels)
    (tmp_path / "a.json").write_bytes(encode_json(coco))
    labels = read_labels(tmp_path / "a.json")
    results = [{**coco["annotations"][0], "score": 0.5}]
    fuzz_parser(tmp_path / "b.json", results, lambda path: (read_predictions(path, labels), read_boxes(path)))


def test_yolo_labels(tmp_path):
    settings = write_yolo_dataset(tmp_path)
    text = tmp_path / "labels/val/0.txt"
    names = {"names": ["person"], "kpt_names": {"0": list("abcdefghi")}, "flip_idx": [1, 0, *range(2, 9)]}
    fuzz_parser(text, text.read_bytes(), lambda path: read_labels(settings, split="val").format_summary())
    fuzz_parser(
        settings,
        {"path": ".", "train": "images/train", "val": ["images"], "kpt_shape": [9, 3], **names},
        load_and_validate_labels,
    )


@pytest.mark.integration
def test_matlab_labels(tmp_path):
    from scipy.io import savemat

    (tmp_path / "im0001.jpg").touch()
    savemat(tmp_path / "joints.mat", {"joints": np.ones((3, 14, 1))})
    fuzz_parser(
        tmp_path / "joints.mat",
        (tmp_path / "joints.mat").read_bytes(),
        load_and_validate_labels,
        case_count=CASE_COUNT // 5,
    )


def test_exponential_yaml_aliases_are_rejected(tmp_path):
    levels = [f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(12)]
    (tmp_path / "a.yaml").write_text("\n".join(["kpt_shape: [9, 3]", "a0: &a0 [x]", *levels, "train: *a12"]))
    with limit_resources(), pytest.raises(EdgePoseError, match="aliases"):
        read_labels(tmp_path / "a.yaml")
