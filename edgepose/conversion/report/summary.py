"""The report of a conversion and its verification results."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Mapping, Sequence

from onnx import ModelProto

from edgepose.calibration.qdq import find_int8_layers, remove_qdq
from edgepose.calibration.table import ScaleTable
from edgepose.conversion.verification.comparison import Comparison
from edgepose.core.arrays import Shape
from edgepose.core.networks import Networks
from edgepose.core.spec import ModelSpec
from edgepose.graph import editing
from edgepose.graph.fp16 import convert_to_fp32, get_fp32_nodes
from edgepose.graph.macs import count_macs
from edgepose.graph.models import Graphs
from edgepose.model_files.engine_file import DlaPlacement

_MAX_LISTED_ITEMS = 5
_NETWORK_PREFIXES = Networks("", "refiner:")
_MAX_DLA_SUBGRAPHS = 16  # per DLA core


@dataclass(frozen=True)
class Layer:
    name: str
    precision: str
    multiply_adds: int
    int8_cost_percent: float | None  # the OKS lost with this layer alone in INT8


def _describe_layers(model: ModelProto, costs: Mapping[str, float], prefix: str) -> list[Layer]:
    macs = count_macs(convert_to_fp32(remove_qdq(model)))
    precisions = {**dict.fromkeys(get_fp32_nodes(model), "fp32"), **dict.fromkeys(find_int8_layers(model), "int8")}
    default_precision = "fp32" if editing.read_spec(model).precision == "fp32" else "fp16"
    names = [node.name for node in model.graph.node if node.name in macs or node.name in costs]
    return [
        Layer(prefix + name, precisions.get(name, default_precision), macs.get(name, 0), costs.get(name))
        for name in names
    ]


def _get_network_layer_name(node_name: str) -> str:
    """Return the `Layer.name` of a node that an end-to-end graph copied from a network, such as "pose/conv"."""
    network_name, _, name = node_name.partition("/")
    return f"{_NETWORK_PREFIXES.last if 'pose' in network_name else _NETWORK_PREFIXES.first}{name}"


def _describe_end_to_end(spec: ModelSpec) -> str:
    layout = "float32 NCHW" if spec.float_input else "uint8 NHWC"
    height, width = spec.input_size
    return (
        f"end-to-end in {spec.precision.upper()}: {height}x{width} frames as {layout} BGR, "
        f"max_people {spec.max_detections}, threshold {spec.threshold:.3g}"
    )


@dataclass
class Report:
    """The verification results and the output of `convert`.

    Attributes:
        checks: Each comparison with the source. There are none with `verify=False`.
        engine_verified: Whether the engine itself ran and matched its source.
        milliseconds: The engine latency by precision, for each engine that could run.
        fp16_fallback_layers: The INT8 layers that TensorRT could only build in FP16.
        detector_output: With `separate_files`, the file of a two-network model's detector.
    """

    source: Path
    output: Path
    spec: ModelSpec
    layers: list[Layer]
    checks: list[Comparison] = field(default_factory=list)
    tensorrt: str | None = None  # set once an engine is built
    engine_verified: bool = False
    milliseconds: dict[str, float] = field(default_factory=dict)
    timed_shape: Shape | None = None
    dla_placement: DlaPlacement | None = None
    source_warnings: list[str] = field(default_factory=list)
    fp16_fallback_layers: list[str] = field(default_factory=list)
    detector_output: Path | None = None

    @classmethod
    def from_graphs(cls, source: Path, output: Path, graphs: Graphs, table: ScaleTable | None) -> Report:
        costs = [part.layer_costs for part in table.parts] if table else [{}] * len(graphs)
        layers = [
            layer for arguments in zip(graphs, costs, _NETWORK_PREFIXES) for layer in _describe_layers(*arguments)
        ]
        return cls(source, output, editing.read_spec(graphs.first), layers)

    def record_fp16_fallback(self, layers_by_network: Sequence[Sequence[str]]) -> None:
        """Mark as FP16 the layers that TensorRT could not build in INT8, given for each network in order."""
        names = [prefix + name for prefix, layers in zip(_NETWORK_PREFIXES, layers_by_network) for name in layers]
        self.fp16_fallback_layers = names
        if self.spec.is_end_to_end:
            names = [*names, *map(_get_network_layer_name, names)]
        self.layers = [replace(layer, precision="fp16") if layer.name in names else layer for layer in self.layers]

    @property
    def passed(self) -> bool:
        """Whether the model was verified and passed every check."""
        return bool(self.checks) and all(check.passed for check in self.checks)

    @property
    def int8_share(self) -> float:
        """The fraction of multiply-adds that run in INT8."""
        macs = sum(layer.multiply_adds for layer in self.layers)
        return sum(layer.multiply_adds for layer in self.layers if layer.precision == "int8") / max(macs, 1)

    @property
    def int8_lacks_speedup(self) -> bool:
        return self.milliseconds.get("int8", 0) >= self.milliseconds.get("fp16", float("inf"))

    @property
    def warnings(self) -> list[str]:
        warnings = list(self.source_warnings)
        if not self.checks:
            warnings.append("nothing was verified")
        elif self.tensorrt and not self.engine_verified and self.passed:
            warnings.append(
                "the engine itself is unverified: it cannot run here without a GPU and pycuda, "
                "so only the ONNX graph that it was built from was checked"
            )
        if self.int8_lacks_speedup:
            warnings.append("INT8 is no faster than FP16 on this GPU, so the engine is FP16")
        if self.fp16_fallback_layers:
            names = ", ".join(self.fp16_fallback_layers)
            warnings.append(f"TensorRT cannot build these layers in INT8, so they run in FP16: {names}")
        if self.dla_placement and self.dla_placement.subgraphs > _MAX_DLA_SUBGRAPHS:
            warnings.append(
                f"GPU layers split the network into {self.dla_placement.subgraphs} DLA subgraphs, and a core supports "
                f"{_MAX_DLA_SUBGRAPHS}, so the rest fall back too; --dla will not free the GPU for this model"
            )
        return warnings

    def lines(self) -> list[str]:
        """Return the report as lines of text."""
        lines = [check.format_summary() for check in self.checks]
        if self.spec.is_end_to_end:
            lines.append(_describe_end_to_end(self.spec))
        if self.spec.precision == "int8":
            fp16_layers = [
                layer for layer in self.layers if layer.int8_cost_percent is not None and layer.precision != "int8"
            ]
            lines.append(
                f"{self.int8_share:.1%} of the multiply-adds are in INT8; {len(fp16_layers)} layers were left in FP16"
            )
            for check in self.checks[-1:]:
                keypoint_losses = sorted(check.get_loss_by_keypoint().items(), key=lambda item: -item[1])[
                    :_MAX_LISTED_ITEMS
                ]
                lines.append(
                    "keypoints with the highest OKS loss: "
                    + ", ".join(f"{name} {loss:.1f}%" for name, loss in keypoint_losses)
                )
            for layer in self.rank_layers_by_sensitivity()[:_MAX_LISTED_ITEMS]:
                lines.append(f"  {layer.int8_cost_percent:5.2f}% alone in INT8, now {layer.precision}: {layer.name}")
        if self.dla_placement:
            gpu_layer_count = self.dla_placement.gpu_layers
            layer_count = self.dla_placement.layers
            lines.append(
                f"{gpu_layer_count} of {layer_count} layers ({gpu_layer_count / max(layer_count, 1):.0%}) "
                "fall back from the DLA to the GPU"
            )
        shape = " for a batch of {} at {}x{}".format(*self.timed_shape) if self.timed_shape else ""
        if self.spec.is_end_to_end:
            shape = " for a frame"
        lines += [
            f"{precision.upper()} engine: {latency_ms:.2f} ms{shape}"
            for precision, latency_ms in self.milliseconds.items()
        ]
        return lines + [f"warning: {warning}" for warning in self.warnings]

    def rank_layers_by_sensitivity(self) -> list[Layer]:
        measured_layers = [layer for layer in self.layers if layer.int8_cost_percent is not None]
        return sorted(measured_layers, key=lambda layer: -(layer.int8_cost_percent or 0))

    def to_dict(self) -> dict[str, Any]:
        return {
            "source": str(self.source),
            "output": str(self.output),
            "detector_output": self.detector_output and str(self.detector_output),
            "precision": self.spec.precision,
            "passed": self.passed,
            "tensorrt": self.tensorrt,
            "engine_verified": self.engine_verified,
            "milliseconds": self.milliseconds,
            "timed_shape": self.timed_shape,
            "dla_placement": self.dla_placement and asdict(self.dla_placement),
            "int8_share": self.int8_share,
            "fp16_fallback_layers": self.fp16_fallback_layers,
            "warnings": self.warnings,
            "checks": [check.to_dict() for check in self.checks],
            "layers": [asdict(layer) for layer in self.layers],
        }
