"""The tensor descriptions of `edgepose info` and of an engine's JSON, compared with what the runtimes report."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime
import pytest

from edgepose import convert
from edgepose.conversion.engine_builder import EngineBuilder
from edgepose.core.skeletons import COCO17
from edgepose.core.spec import ModelSpec
from edgepose.graph.end_to_end import EndToEndOptions, build_end_to_end_graph
from edgepose.model_files.engine_file import Engine, load_engines, save_engines
from edgepose.model_files.onnx_file import parse_networks
from edgepose.model_files.paths import resolve_model_path
from tests.support.tiny_cascade import make_tiny_cascade

STORED = Path(__file__).parents[1] / "stored"
SHAPE_KEYS = ("min_shape", "opt_shape", "max_shape")


def read_info(cli, *arguments):
    return json.loads(cli.succeeds("info", *arguments, "--json", "-"))


def list_network_tensors(document):
    return [document[key] for key in ("tensors", "refiner_tensors") if key in document]


def assert_tensors_match_inference(document, path):
    """Run each network of the ONNX file `path` on inputs of the described names, types and shapes."""
    networks = parse_networks(path.read_bytes(), path)
    descriptions = list_network_tensors(document)
    assert len(descriptions) == len(networks)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    for network, tensors in zip(networks, descriptions):
        session = onnxruntime.InferenceSession(network.graph, options)
        for key in SHAPE_KEYS:
            feed = {tensor["name"]: np.zeros(tensor[key], tensor["type"]) for tensor in tensors["inputs"]}
            outputs = zip(session.get_outputs(), session.run(None, feed))
            expected = [(argument.name, array.dtype.name, list(array.shape)) for argument, array in outputs]
            assert [(tensor["name"], tensor["type"], tensor[key]) for tensor in tensors["outputs"]] == expected
        for argument, tensor in zip(session.get_inputs(), tensors["inputs"]):
            assert tensor["shape"] == [length if isinstance(length, int) else -1 for length in argument.shape]
            assert tensor["shape"][tensor["layout"].index("C")] in (3, 4)  # a fusion input has a guide channel


def test_default_model_is_described_without_the_onnx_package():
    code = "import sys; sys.modules['onnx'] = None; from edgepose.cli import main; main(['info', '--json', '-'])"
    document = json.loads(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)
    assert_tensors_match_inference(document, resolve_model_path(None))
    assert not document["needs_conversion"]


def test_text_has_the_input_format_and_a_row_for_every_tensor(cli, tiny_cascade):
    text = cli.succeeds("info", tiny_cascade)
    rows = [line.split() for line in text.splitlines()]
    assert "The input of the graph is raw BGR" in text
    assert [row[1] for row in rows if row[:1] == ["output"]] == ["heatmaps", "offsets", "sides", "maps"]
    assert ["input", "frame", "uint8", "NHWC", "1x32x32x3", "1x64x96x3", "1x96x96x3"] in rows
    assert ["output", "maps", "float32", "NCHW", "1x86x4x4", "4x86x4x4", "32x86x4x4"] in rows


@pytest.mark.parametrize("path", sorted(STORED.glob("*.onnx")), ids=lambda path: path.name)
def test_stored_file_is_described(cli, path):
    assert_tensors_match_inference(read_info(cli, path), path)


@pytest.mark.parametrize("float_input", [False, True])
def test_end_to_end_file_is_described(cli, tmp_path, float_input):
    path = tmp_path / "pose.onnx"
    graph = build_end_to_end_graph(make_tiny_cascade(), EndToEndOptions((64, 96), 2, float_input))
    path.write_bytes(graph.SerializeToString())
    document = read_info(cli, path)
    assert_tensors_match_inference(document, path)
    for tensor in document["tensors"]["outputs"]:
        assert len(tensor["layout"].split(",")) == len(tensor["shape"])


@pytest.mark.slow
def test_checkpoint_with_several_inputs_is_described_as_it_converts(cli, tmp_path):
    pytest.importorskip("torch")
    from edgepose.networks.checkpoint import Checkpoint
    from edgepose.networks.registry import build_network, create_named_spec

    spec = replace(create_named_spec("hrnet-w32-fusion", COCO17, "64x64"), width=4, max_batch=5)
    Checkpoint(build_network(spec).eval(), spec).save(tmp_path / "pose.pt")
    convert(tmp_path / "pose.pt", tmp_path / "pose.onnx", verify=False)
    document = read_info(cli, tmp_path / "pose.pt")
    assert len(document["tensors"]["inputs"]) == 3
    assert_tensors_match_inference(document, tmp_path / "pose.onnx")
    assert document["needs_conversion"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["yolo11n-pose.onnx", "exports/rtmdet-nano"])
def test_third_party_file_is_described_as_it_converts(cli, data, tmp_path, name):
    convert(data / "models" / name, tmp_path / "pose.onnx", verify=False)
    document = read_info(cli, data / "models" / name)
    assert_tensors_match_inference(document, tmp_path / "pose.onnx")
    assert document["needs_conversion"]


@pytest.mark.integration
def test_engine_json_matches_the_networks_and_profiles_of_the_real_builder(
    cli, real_builder, tiny_cascade, tmp_path, monkeypatch
):
    parsed_models = []
    profiles = []
    parse_model = EngineBuilder._parse_model
    add_profile = real_builder.trt.IBuilderConfig.add_optimization_profile

    def record_model(builder, model):
        parsed_models.append(parse_model(builder, model))
        return parsed_models[-1]

    def record_profile(config, profile):
        profiles.append([list(shape) for shape in profile.get_shape("frame")])
        return add_profile(config, profile)

    monkeypatch.setattr(EngineBuilder, "_parse_model", record_model)
    with mock.patch.object(real_builder.trt.IBuilderConfig, "add_optimization_profile", record_profile):
        convert(tiny_cascade, tmp_path / "pose.engine", precision="fp16", verify=False)
    sidecar = json.loads((tmp_path / "pose.engine.json").read_text())
    descriptions = [sidecar["tensors"], sidecar["refiner"]["tensors"]]
    assert list_network_tensors(read_info(cli, tmp_path / "pose.engine")) == descriptions
    assert len(parsed_models) == len(profiles) == 2
    for (network, _), profile, tensors in zip(parsed_models, profiles, descriptions):
        described = [*tensors["inputs"], *tensors["outputs"]]
        actual = [network.get_input(0), *map(network.get_output, range(network.num_outputs))]
        assert "raw BGR" in tensors["input_format"]
        assert [(tensor["name"], tensor["type"], tensor["shape"]) for tensor in described] == [
            (tensor.name, np.dtype(real_builder.trt.nptype(tensor.dtype)).name, list(tensor.shape)) for tensor in actual
        ]
        for key, input_shape in zip(SHAPE_KEYS, profile):
            actual[0].shape = input_shape
            assert [tensor[key] for tensor in described] == [list(tensor.shape) for tensor in actual]


def test_engine_json_without_tensors_opens(cli, tmp_path):
    save_engines([Engine(b"ftrt", ModelSpec(), ["frame"], ["heatmaps"], "10.3", "Orin")], tmp_path / "pose.engine")
    sidecar = json.loads((tmp_path / "pose.engine.json").read_text())
    del sidecar["tensors"]
    (tmp_path / "pose.engine.json").write_text(json.dumps(sidecar))
    assert load_engines(tmp_path / "pose.engine").first.outputs == ["heatmaps"]
    assert "does not describe the tensors" in cli.succeeds("info", tmp_path / "pose.engine")
