"""A synthetic part affinity network."""

import numpy as np

from benchmarks.paf_maps import arrange_people, render_maps
from edgepose.core.skeletons import TRTPOSE18
from tests.support.models import make_node, write_third_party_onnx


def write_constant_paf_model(path, skeleton):
    """Write a model that outputs the maps of one person, as OpenPose or trt_pose arranges them, for any image."""
    maps = render_maps(arrange_people(skeleton, 1), skeleton, (24, 32))[None]
    outputs = (
        {"cmap": maps[:, :18], "paf": maps[:, 19 + (np.arange(42) ^ 1)]} if skeleton is TRTPOSE18 else {"out": maps}
    )
    nodes = [make_node("GlobalAveragePool", ["image"], "mean"), make_node("Conv", ["mean", "zeros"], "zero")]
    nodes += [make_node("Add", ["zero", f"{name}_values"], name) for name in outputs]
    weights = {"zeros": np.zeros((1, 3, 1, 1), np.float32), **{f"{name}_values": outputs[name] for name in outputs}}
    return write_third_party_onnx(path, nodes, weights, dict.fromkeys(outputs, 4), (1, 3, 192, 256))
