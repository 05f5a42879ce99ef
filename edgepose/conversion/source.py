"""Loading any model file as simplified graphs with uint8 frame inputs."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Mapping, Sequence

from onnx import ModelProto

from edgepose._system.files import read_bytes
from edgepose.backends.runner import Runner
from edgepose.calibration.images import create_cpu_runners
from edgepose.calibration.qdq import remove_qdq
from edgepose.conversion.simplification import simplify_imported_graph
from edgepose.conversion.third_party import ThirdPartyModel, read_third_party_model, require_exported_size
from edgepose.core.arrays import Floats, Size
from edgepose.core.networks import Networks
from edgepose.core.spec import ModelSpec, parse_size
from edgepose.errors import InputError, ModelError, get_first_line
from edgepose.graph import editing
from edgepose.graph.fp16 import convert_to_fp32
from edgepose.graph.frame_input import prepend_preprocessing
from edgepose.graph.models import Graphs, read_graphs
from edgepose.graph.session import open_session
from edgepose.graph.simplify import simplify_graph
from edgepose.model_files.mmdeploy import read_sdk_description
from edgepose.model_files.onnx_file import has_edgepose_metadata
from edgepose.model_files.paths import ModelKind, detect_model_kind, get_factory_hint
from edgepose.model_files.recipes import reject_description

if TYPE_CHECKING:
    from edgepose.conversion.modules import UserNetwork


@dataclass(frozen=True)
class ShapeOptions:
    """The properties of a model that a conversion may change, besides its precision."""

    size: int | str | Size | None = None
    batch: int | None = None
    stages: int | None = None
    static_shape: bool = False  # the DLA requires a static input shape
    description: Mapping[str, Any] = field(default_factory=dict)  # metadata that the file lacks
    use_onnxsim: bool = True  # on an imported graph that needs it

    def apply(self, specs: Networks[ModelSpec]) -> Networks[ModelSpec]:
        """Return `specs` with these options applied.

        In a cascade, `batch` applies to the pose network, and `size` and `static_shape` to the detector.
        """
        specs = specs.map(lambda spec: replace(spec, fp16_on_load=False))
        if self.size is not None:
            specs = specs.replace_first(specs.first.resized(self.size))
        if self.batch is not None:
            specs = specs.replace_last(replace(specs.last, max_batch=self.batch))
        if self.static_shape:
            if specs.pose is None and self.batch not in (None, 1):
                raise InputError(f"`batch` must be 1 on the DLA, which requires a static shape, got {self.batch}")
            specs = specs.replace_first(replace(specs.first, fit_to_frame=False, max_batch=1))
        return specs


@dataclass(frozen=True)
class SourceModel:
    graphs: Graphs  # at their stored precision
    full_precision: Graphs
    open_runners: Callable[[], Networks[Runner]]  # the unmodified source, which the result must match
    stored_precision: str | None = None  # of a third-party file; `graphs` are then FP32
    warnings: Sequence[str] = ()


def load_source(path: Path, shape_options: ShapeOptions) -> SourceModel:
    kind = detect_model_kind(path)
    if kind is ModelKind.ENGINE:
        raise ModelError(f"{path} is an engine, which cannot be converted; start from its ONNX file or checkpoint")
    if kind is ModelKind.CHECKPOINT:
        return _load_checkpoint_source(path, shape_options)
    data = read_bytes(path, ModelError)
    if not has_edgepose_metadata(data):
        return _load_third_party_source(path, shape_options)

    reject_description(shape_options.description, path)
    graphs = read_graphs(data, path)
    stored_specs = graphs.map(lambda graph: editing.read_spec(graph, path))
    if stored_specs.first.is_end_to_end:  # its shapes and precision are final
        return SourceModel(graphs, graphs, lambda: create_cpu_runners(graphs.map(restore_fp32)))
    _require_stages(shape_options, stored_specs.first, path)
    for graph, stored_spec, spec in zip(graphs, stored_specs, shape_options.apply(stored_specs)):
        if stored_spec.architecture == "foreign":
            _require_supported_shape(
                stored_spec, spec, None if stored_spec.fit_to_frame else stored_spec.input_size, path
            )
        editing.set_spec(graph, spec)
    reference = full_precision = graphs.map(restore_fp32)
    if shape_options.use_onnxsim and all(
        spec.architecture == "foreign" and spec.precision == "fp32" for spec in stored_specs
    ):
        graphs = full_precision = graphs.map(simplify_imported_graph)
    return SourceModel(graphs, full_precision, lambda: create_cpu_runners(reference))


def restore_fp32(graph: ModelProto) -> ModelProto:
    spec = editing.read_spec(graph)
    result = editing.copy_model(graph) if spec.precision == "fp32" else convert_to_fp32(remove_qdq(graph))
    update_spec = editing.store_spec if spec.is_end_to_end else editing.set_spec
    update_spec(result, replace(spec, precision="fp32"))
    return result


def _require_stages(shape_options: ShapeOptions, stored_spec: ModelSpec, path: object) -> None:
    if shape_options.stages not in (None, stored_spec.stages):
        raise InputError(f"`stages` requires a checkpoint, but {path} is a graph with {stored_spec.stages} stages")


def _require_supported_shape(stored_spec: ModelSpec, spec: ModelSpec, exported_size: Size | None, path: object) -> None:
    """Reject a size or batch in `spec` that a third-party graph has built into its constants."""
    if exported_size is not None:
        require_exported_size(spec, exported_size, path)
    if stored_spec.max_batch == 1 < spec.max_batch:
        raise ModelError(f"{path} was exported with a batch size of 1; export it again with a dynamic batch")


class _OriginalRunner(Runner):
    """Runs an unmodified graph. Outputs are not bound to buffers, since NMS makes their shapes vary by image."""

    name = "onnxruntime"

    def __init__(self, graph: ModelProto, spec: ModelSpec) -> None:
        graph = editing.copy_model(graph)
        prepend_preprocessing(graph, spec)
        self.spec = spec
        self._session = open_session(graph.SerializeToString(), "the model")

    def run(self) -> Sequence[Floats]:
        try:
            return list(self._session.run(None, {self._session.get_inputs()[0].name: self._inputs[0]}))
        except Exception as error:  # ONNX Runtime's exceptions share no narrower base
            raise ModelError(
                f"the model does not run on input of shape {self._shapes[0]}: {get_first_line(error)}"
            ) from error

    def close(self) -> None:
        self._session = None


def _import_third_party_model(
    imported: ThirdPartyModel, shape_options: ShapeOptions, name: object, open_reference: Callable[[ModelSpec], Runner]
) -> SourceModel:
    _require_stages(shape_options, imported.spec, name)
    spec = shape_options.apply(Networks(imported.spec)).first
    _require_supported_shape(imported.spec, spec, editing.get_fixed_input_size(imported.graph), name)
    prepend_preprocessing(imported.graph, spec)
    graphs = Networks(simplify_graph(imported.graph))
    if shape_options.use_onnxsim:
        graphs = graphs.map(simplify_imported_graph)
    return SourceModel(graphs, graphs, lambda: Networks(open_reference(spec)), imported.precision, imported.warnings)


def _load_third_party_source(path: Path, shape_options: ShapeOptions) -> SourceModel:
    imported = read_third_party_model(
        editing.read_onnx(path), shape_options.description, path, read_sdk_description(path), shape_options.size
    )
    return _import_third_party_model(
        imported, shape_options, path, lambda spec: _OriginalRunner(imported.original, spec)
    )


def load_network_source(network: UserNetwork, shape_options: ShapeOptions) -> SourceModel:
    from edgepose.conversion.modules import ModuleRunner, export_user_network

    size = shape_options.size or shape_options.description.get("size") or network.size
    if size is None or not ("decoder" in shape_options.description or network.metadata):
        raise InputError(
            f"{network.name} needs a recipe that specifies its decoder and input size, such as a file "
            'with the lines [model], decoder = "heatmap" and size = "256x192"'
        )
    height, width = parse_size(size)
    size = height, width or height
    imported = read_third_party_model(
        export_user_network(network, size), {**shape_options.description, "size": size}, network.name, {}
    )
    shape_options = replace(shape_options, size=None)
    return _import_third_party_model(
        imported, shape_options, network.name, lambda spec: ModuleRunner(network, spec, imported.output_names)
    )


def _load_checkpoint_source(path: Path, shape_options: ShapeOptions) -> SourceModel:
    from edgepose.conversion.export import export_checkpoint
    from edgepose.networks.checkpoint import Checkpoint, load_checkpoint
    from edgepose.networks.runner import TorchRunner

    if shape_options.description.get("decoder") not in (None, "trt_pose"):  # that network is built in
        raise InputError(
            f"{path} contains only weights, and a recipe's decoder cannot rebuild a network; {get_factory_hint(path)}"
        )
    checkpoint = load_checkpoint(path, **{"size": shape_options.size, **shape_options.description})
    if shape_options.stages is not None:
        checkpoint = checkpoint.truncate_stages(shape_options.stages)
    parts = checkpoint.parts
    specs = shape_options.apply(parts.map(lambda part: part.spec))

    def export_graph(part: Checkpoint, spec: ModelSpec) -> ModelProto:
        graph = editing.convert_constants_to_initializers(export_checkpoint(part))
        prepend_preprocessing(graph, spec)
        return simplify_graph(graph)

    def open_runner(part: Checkpoint, spec: ModelSpec) -> Runner:
        return TorchRunner(part.network, spec)

    graphs = parts.map_pairs(export_graph, specs)
    return SourceModel(graphs, graphs, lambda: parts.map_pairs(open_runner, specs))
