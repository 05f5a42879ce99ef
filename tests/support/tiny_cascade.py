"""A two-network model that converts in a fraction of a second, for tests of decision logic.

The detector finds one person in each 32x32 block that is not dark. The heatmap peaks are at fixed cells, and the pixels
change only the scores, boxes and offsets. So rounding never switches a peak, and a verdict is the same on every CPU.
"""

from dataclasses import replace

import numpy as np
from onnx import TensorProto, helper

from edgepose.calibration.calibrate import CalibrationData, measure_scales
from edgepose.calibration.images import CalibrationDataset
from edgepose.conversion.verification.samples import generate_check_samples, generate_wide_samples
from edgepose.core.networks import Networks
from edgepose.core.skeletons import COCO17
from edgepose.decoders import create_spec
from edgepose.graph import editing
from edgepose.graph.editing import make_node

_BLOCK_PIXELS = 32
_BLOCK_CELLS = 4
_FEATURE_COUNT = 16
_KEYPOINT_COUNT = len(COCO17)


def _make_network(spec, heads):
    """Return a graph for `spec`. Its features are about 1 in a grey block, and 0 in a black one.

    `heads` maps each output name to `(gains, biases)`, of shapes (C, 4, 4) and (C,). A block's output cells are about
    `gains * feature + biases`.
    """
    rng = np.random.default_rng(0)
    model = helper.make_model(helper.make_graph([], "tiny", [], []), opset_imports=[helper.make_opsetid("", 17)])
    model.ir_version = 8
    model.graph.input.append(helper.make_tensor_value_info("frame", TensorProto.UINT8, None))

    def sample_averaging_weights(*shape):
        weights = rng.uniform(0, 1, shape) ** 4
        return weights / weights.sum((1, 2, 3), keepdims=True)

    def make_convolution(source, name, weights, biases=0.0, **attributes):
        editing.add_constant(model, f"{name}_weights", weights)
        editing.add_constant(model, f"{name}_biases", np.zeros(len(weights)) + biases)
        return make_node("Conv", [source, f"{name}_weights", f"{name}_biases"], name, **attributes)

    nodes = [
        make_node("Cast", ["frame"], "float", to=TensorProto.FLOAT),
        make_node("Transpose", ["float"], "planes", perm=[0, 3, 1, 2]),
        make_convolution("planes", "stem", sample_averaging_weights(_FEATURE_COUNT, 3, 8, 8) / 128, strides=[8, 8]),
        make_node("Relu", ["stem"], "cells"),
        make_convolution(
            "cells",
            "body",
            sample_averaging_weights(_FEATURE_COUNT, _FEATURE_COUNT, _BLOCK_CELLS, _BLOCK_CELLS),
            strides=[_BLOCK_CELLS] * 2,
        ),
        make_node("Relu", ["body"], "features"),
    ]
    for name, (gains, biases) in heads.items():
        weights = gains.reshape(-1, 1, 1, 1) * sample_averaging_weights(gains.size, _FEATURE_COUNT, 1, 1)
        nodes.append(make_convolution("features", f"{name}_head", weights, np.repeat(biases, _BLOCK_CELLS**2)))
        nodes.append(make_node("DepthToSpace", [f"{name}_head"], name, blocksize=_BLOCK_CELLS, mode="CRD"))
        model.graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * 4))
    editing.set_nodes(model, nodes)
    editing.set_spec(model, spec)
    return model


def _make_peaks(count):
    """Return (count, 4, 4) maps that are 1 at one cell and 0 elsewhere. Consecutive maps use consecutive cells."""
    return np.eye(_BLOCK_CELLS**2)[np.arange(count) % _BLOCK_CELLS**2].reshape(count, _BLOCK_CELLS, _BLOCK_CELLS)


def _make_uniform_maps(count, value):
    return np.full((count, _BLOCK_CELLS, _BLOCK_CELLS), value)


def make_tiny_cascade():
    """Return the FP32 detector and pose network, with the default model's decoders and output layouts."""
    shared_fields = {"fp16_on_load": True, "size_multiple": _BLOCK_PIXELS}
    detector_spec = create_spec("finder", architecture="finder", input_size=(96, 96), **shared_fields)
    detector_heads = {
        "heatmaps": (0.6 * _make_peaks(_KEYPOINT_COUNT + 1), np.zeros(_KEYPOINT_COUNT + 1)),
        "offsets": (_make_uniform_maps(2 * _KEYPOINT_COUNT, 0.1), np.zeros(2 * _KEYPOINT_COUNT)),
        "sides": (_make_uniform_maps(4, 0.1), np.log([0.3, 0.5, 0.3, 0.5])),
    }
    pose_spec = create_spec("refiner", architecture="refiner", input_size=(32, 32), max_batch=32, **shared_fields)
    # The offsets follow the pixels. The logits of the scores are high, except for an all-black crop.
    pose_gains = [
        8 * _make_peaks(_KEYPOINT_COUNT),
        _make_uniform_maps(2 * _KEYPOINT_COUNT, 0.3),
        _make_uniform_maps(2 * _KEYPOINT_COUNT + 1, 4.0),
    ]
    pose_heads = {"maps": (np.concatenate(pose_gains), np.zeros(5 * _KEYPOINT_COUNT + 1))}
    return Networks(_make_network(detector_spec, detector_heads), _make_network(pose_spec, pose_heads))


def measure_tiny_scales(graphs):
    """Return the INT8 scale table of both of `graphs`, measured on six mosaics and the two flat frames."""
    spec = editing.read_spec(graphs.first)
    samples = [*generate_wide_samples(spec), *generate_check_samples(spec)[-2:]]

    def read_images(indices):
        return ((samples[index].name, samples[index].image) for index in indices)

    dataset = CalibrationDataset("the samples", range(len(samples)), read_images, top_down=False)
    data = CalibrationData(dataset, dataset, dataset, "", len(dataset))
    return replace(measure_scales(Networks(graphs.first), data, []), refiner=measure_scales(graphs, data, []))
