"""`edgepose.convert`: convert a model file to a verified ONNX file or engine."""

from __future__ import annotations

import logging
import math
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, Iterable

from edgepose._system.dependencies import wrap_import_errors
from edgepose._system.files import PathLike, as_path, check_output, write_bytes, write_files_atomically
from edgepose._system.output_kinds import ENGINE, ONNX, check_output_kind
from edgepose.calibration.images import open_dataset, preload_samples
from edgepose.conversion.end_to_end import (
    create_end_to_end_options,
    prepare_end_to_end_source,
    read_end_to_end_options,
)
from edgepose.conversion.engine_builder import EngineBuilder
from edgepose.conversion.int8 import ScaleSource
from edgepose.conversion.precision import AUTO, build_fastest_model, choose_precisions
from edgepose.conversion.report.summary import Report
from edgepose.conversion.source import ShapeOptions, load_network_source, load_source
from edgepose.conversion.steps import Conversion
from edgepose.conversion.verification.samples import generate_check_samples, generate_frame_samples
from edgepose.core.arrays import Size
from edgepose.core.spec import PRECISIONS
from edgepose.errors import InputError, OutputError
from edgepose.graph import editing
from edgepose.graph.models import Graphs, serialise_graphs
from edgepose.model_files.engine_file import get_metadata_path, get_pose_plan_path, save_engines
from edgepose.model_files.onnx_file import get_detector_path
from edgepose.model_files.paths import (
    MODELS_DIRECTORY,
    ModelKind,
    detect_program_format,
    get_factory_hint,
    get_kind_by_suffix,
    list_model_files,
    resolve_model_path,
)
from edgepose.model_files.recipes import check_recipe_has_model, read_recipes

if TYPE_CHECKING:
    from torch import nn

    from edgepose.conversion.modules import UserNetwork

log = logging.getLogger(__name__)

_MAX_CHECK_IMAGES = 100
_FACTORY_PATTERN = re.compile(r"([\w.]+|.+\.py):[^\W\d]\w*")


@wrap_import_errors()
def convert(
    model: PathLike | nn.Module | None = None,
    output: PathLike | None = None,
    *,
    precision: str | None = None,
    size: int | str | Size | None = None,
    stages: int | None = None,
    batch: int | None = None,
    calib: PathLike | None = None,
    scales: PathLike | None = None,
    dla: int | None = None,
    recipe: PathLike | Iterable[PathLike] | None = None,
    tolerance: float | None = None,
    workspace: int | None = None,
    check_images: PathLike | None = None,
    images: PathLike | None = None,
    verify: bool = True,
    weights: PathLike | None = None,
    trust: bool = False,
    separate_files: bool = False,
    end_to_end: bool = False,
    frame: str | Size | None = None,
    max_people: int | None = None,
    float_input: bool = False,
    threshold: float | None = None,
    detector: PathLike | None = None,
    detector_recipe: PathLike | None = None,
    **description: Any,
) -> Report:
    """Convert a model to an ONNX file or a TensorRT engine, and compare its poses with the source's on real images.

    Args:
        model: A checkpoint, an ONNX file, an MMDeploy SDK directory or a model name. None is the default model. With a
            recipe, also any `torch.nn.Module`, a "package.module:function" that returns one, or a file for `trust`.
        output: The .onnx or .engine file to write. An engine's metadata and the pose network's plan go beside it.
        precision: "fp32", "fp16", "int8", or "auto", which builds INT8 and FP16 engines and keeps the faster. The
            default is FP16, or INT8 with `calib`, `scales` or an INT8 source. For an end-to-end .onnx file it is
            FP32 in place of FP16, which is slower on a CPU. An end-to-end source keeps its precision.
        size: (height, width) or "HxW" in pixels for a fixed input, or the long side of one that follows the frame.
            For a cascade, it applies to the person detector.
        stages: Truncate a DS-Hourglass checkpoint to this number of stages.
        batch: The maximum batch size, in person crops, of a top-down network or a cascade.
        calib: For INT8: a directory, a video or a label file of images of people.
        scales: The INT8 scale table to use or write. The default is next to `output`.
        dla: The DLA core to build for. For a cascade, only the person detector runs on the DLA.
        recipe: One or more TOML files or built-in names, for a device or for a third-party model.
        tolerance: The percentage of OKS that the result may lose.
        workspace: The maximum TensorRT workspace size, in MB.
        check_images: Additional verification images, as for `calib`. They are also evaluated separately.
        images: The image directory of a label file.
        verify: False skips the comparison, for an untrained network.
        weights: A state dict for the module.
        trust: Open a TorchScript or `torch.export` file, although it can run code as it loads.
        separate_files: Write a cascade as two ordinary ONNX files: the pose network to `output`, and the detector to
            NAME.detector.onnx.
        end_to_end: Write one static graph that takes a frame and outputs final poses.
        frame: With `end_to_end`, the (height, width) or "HxW" of every frame, in pixels.
        max_people: With `end_to_end`, the number of output rows. The default is 20.
        float_input: With `end_to_end`, take float32 NCHW frames instead of uint8 NHWC.
        threshold: With `end_to_end`, the lowest person score that the file outputs; by default the model's own.
            Otherwise, it is a field of `description`.
        detector: With `end_to_end`, the detector of a top-down model. For people, the default is "bundled".
        detector_recipe: The recipe of a third-party `detector`.
        description: What a plain state dict does not record: `skeleton`, `offset_scale`, `tree` and `refinement`.
            For a third-party model, any field of a recipe's `[model]`.

    Returns:
        The report of the checks and the output. `lines()` formats it as text.

    Raises:
        VerificationError: The poses differ by more than the tolerance. Nothing is written.
        InputError: An argument, a recipe or the images cannot be used.
        ModelError: The source is corrupt, or is not a model that edgepose can decode.
        OutputError: The output cannot be written.
        BackendError: TensorRT, or a package that the source needs, is missing or fails.

    Examples:
        >>> from edgepose import convert
        >>> convert("ds-hourglass", "pose.onnx", precision="fp16", size=256).passed
        True
    """
    recipes = read_recipes(recipe)
    arguments = {
        "precision": precision, "size": size, "stages": stages, "batch": batch, "dla": dla,
        "tolerance": tolerance, "workspace": workspace,
    }  # fmt: skip
    options = {**arguments, **recipes.convert, **_drop_none_values(arguments)}
    _check_options(options)
    end_to_end_options = None
    if end_to_end:
        end_to_end_options = create_end_to_end_options(frame, max_people, float_input, threshold)
        check_recipe_has_model("detector", detector, detector_recipe)
        _reject_arguments("does not apply to `end_to_end`, where `max_people` sets the batch size", batch=batch)
        _reject_arguments("cannot be combined with `end_to_end`", dla=options["dla"], separate_files=separate_files)
    else:
        _reject_arguments(
            "requires `end_to_end`; add that, or remove it",
            frame=frame, max_people=max_people, float_input=float_input, detector=detector,
            detector_recipe=detector_recipe,
        )  # fmt: skip
        description["threshold"] = threshold
    has_calibration = bool(calib or scales)
    if has_calibration and precision is None and options["precision"] != AUTO:
        options["precision"] = None  # `calib` and `scales` imply INT8, and arguments override a recipe
    if options["stages"] is not None and model in (None, "bundled", Path("bundled")):
        model = "ds-hourglass"  # the only shipped model that has stages
    weights_path = None if weights is None else as_path(weights)
    source_path, network = _find_source(model, weights_path, trust, options["stages"] is not None)
    detector_path = None if detector is None else resolve_model_path(detector)
    input_paths = [weights_path or source_path, *(list_model_files(detector_path) if detector_path else ())]
    destination, is_engine = _check_destination(output, input_paths, separate_files)
    builder = EngineBuilder(options["workspace"], options["dla"]) if is_engine else None
    if options["precision"] == AUTO and (builder is None or builder.device is None):
        raise InputError(
            "precision 'auto' requires an .engine output and a GPU to benchmark on; otherwise use fp16 or int8"
        )

    model_description = {**recipes.model, **_drop_none_values(description)}
    shape_options = ShapeOptions(
        options["size"], options["batch"], options["stages"], options["dla"] is not None, model_description
    )
    source = load_source(source_path, shape_options) if network is None else load_network_source(network, shape_options)
    if end_to_end:
        source = prepare_end_to_end_source(source, detector_path, detector_recipe)
    spec = editing.read_spec(source.graphs.first)
    if spec.is_end_to_end:
        end_to_end_options = read_end_to_end_options(spec)
        _reject_arguments(
            f"does not apply to {source_path}, which is already end-to-end; convert the original model",
            size=options["size"], stages=options["stages"], batch=batch, dla=options["dla"], calib=calib, scales=scales,
        )  # fmt: skip
    last_spec = editing.read_spec(source.graphs.last)
    precisions = choose_precisions(
        options["precision"], spec, has_calibration=has_calibration, is_for_cpu=end_to_end and not is_engine
    )
    if "fp32" in precisions and options["dla"] is not None:
        raise InputError("precision 'fp32' is not supported on the DLA; use `precision='fp16'` or `precision='int8'`")

    image_directory = None if images is None else as_path(images)
    if end_to_end_options is None:
        samples = generate_check_samples(spec)
    else:
        samples = generate_frame_samples(end_to_end_options.frame_size, end_to_end_options.max_people)
    if check_images is not None:
        samples += preload_samples(
            open_dataset(as_path(check_images), spec, _MAX_CHECK_IMAGES, image_directory), last_spec
        )
    scale_source = None
    if "int8" in precisions and (has_calibration or spec.precision != "int8"):
        scale_source = ScaleSource(source.full_precision, destination, calib, scales, image_directory)
    conversion = Conversion(
        source, source_path, destination, samples, verify, options["tolerance"], scale_source, end_to_end_options
    )
    if builder is None:
        graphs, report = conversion.make_graphs(precisions[0])
        report.detector_output = _save_graphs(graphs, destination, separate_files)
    else:
        result = build_fastest_model(conversion, builder, precisions)
        save_engines(result.engines, destination)
        report = result.report
    if scale_source is not None and "int8" in (report.spec.precision, *report.milliseconds):
        scale_source.save_table()
    report.source_warnings += source.warnings
    if source.stored_precision == "int8" and "int8" not in precisions:
        precision_name = report.spec.precision.upper()
        report.source_warnings.append(f"the source is INT8 and the result {precision_name}; for INT8, add --calib")
    return report


def _find_source(
    model: Any, weights: Path | None, trust: bool, needs_checkpoint: bool
) -> tuple[Path, UserNetwork | None]:
    """Return the path or display name of `model`, and its network if it is PyTorch code."""
    if not (model is None or isinstance(model, (str, os.PathLike))):
        if "torch" not in sys.modules:
            raise InputError(f"model must be a path or a torch.nn.Module, got {type(model).__name__}")
        from edgepose.conversion.modules import load_module  # imports torch, which ONNX conversion does not need

        network = load_module(model, weights)
        return Path(network.name), network
    if _FACTORY_PATTERN.fullmatch(str(model)) and not os.path.exists(str(model)):
        from edgepose.conversion.modules import load_factory

        return Path(str(model)), load_factory(str(model), weights)
    if weights is not None:
        raise InputError(f"`weights` requires a torch.nn.Module or a factory as the model; {get_factory_hint(weights)}")
    path = resolve_model_path(model, ModelKind.CHECKPOINT if needs_checkpoint else ModelKind.ONNX)
    if not (trust and detect_program_format(path)):
        return path, None
    from edgepose.conversion.modules import load_program

    return path, load_program(path)


def _drop_none_values(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _reject_arguments(reason: str, **arguments: Any) -> None:
    """Raise `InputError` for the first of `arguments` that is neither None nor False. `reason` follows its name."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise InputError(f"`{name}` {reason}")


def _save_graphs(graphs: Graphs, path: Path, separate_files: bool) -> Path | None:
    """Write `graphs` to `path`. With `separate_files`, a detector gets its own file, whose path is returned."""
    if not separate_files or graphs.pose is None:
        write_bytes(path, serialise_graphs(graphs))
        return None
    detector_path = get_detector_path(path)
    write_files_atomically({path: serialise_graphs([graphs.pose]), detector_path: serialise_graphs([graphs.first])})
    return detector_path


def _check_options(options: dict[str, Any]) -> None:
    if options["precision"] not in (None, *PRECISIONS, AUTO):
        raise InputError(f"precision must be one of {', '.join(PRECISIONS)}, {AUTO}, got {options['precision']!r}")
    if options["tolerance"] is not None and not 0 < options["tolerance"] < 100:
        raise InputError(f"tolerance must be a percentage of OKS above 0 and below 100, got {options['tolerance']}")
    if options["workspace"] is not None and not 0 < options["workspace"] < math.inf:
        raise InputError(f"workspace must be a positive number of megabytes, got {options['workspace']}")
    if options["dla"] is not None and options["dla"] < 0:
        raise InputError(f"dla must be a DLA core index of 0 or more, got {options['dla']}")


def _check_destination(output: PathLike | None, inputs: list[Path], separate_files: bool) -> tuple[Path, bool]:
    """Validate `output`, which must not overwrite any of `inputs`. Return its path and whether it is an engine."""
    if output is None or get_kind_by_suffix(as_path(output)) not in (ModelKind.ONNX, ModelKind.ENGINE):
        raise OutputError(f"output must be named *.onnx or *.engine, got {str(output)!r}")
    path = as_path(output)
    is_engine = get_kind_by_suffix(path) is ModelKind.ENGINE
    if is_engine and separate_files:
        raise InputError(f"`separate_files` requires an .onnx output, got {path}; engines are always separate plans")
    companion_paths = [get_metadata_path(path), get_pose_plan_path(path)] if is_engine else []
    if separate_files:
        companion_paths.append(get_detector_path(path))
    for output_path in (path, *companion_paths):
        check_output(output_path, [*inputs, *MODELS_DIRECTORY.iterdir()])
    check_output_kind(path, ENGINE if is_engine else ONNX, "output")
    if separate_files:
        check_output_kind(get_detector_path(path), ONNX, "output")
    return path, is_engine
