"""Wrap a model's networks in one static ONNX graph that takes a frame and outputs final poses."""

from edgepose.graph.end_to_end.assembly import build_end_to_end_graph
from edgepose.graph.end_to_end.options import EndToEndOptions, check_end_to_end_support, create_end_to_end_spec

__all__ = ["EndToEndOptions", "build_end_to_end_graph", "check_end_to_end_support", "create_end_to_end_spec"]
