"""`edgepose convert`."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from edgepose._system.files import write_bytes
from edgepose._system.output_kinds import ENGINE, ONNX, PAGE
from edgepose.cli.options import PATH, images_option, json_option, list_media_inputs, write_report
from edgepose.cli.outputs import OutputPath, check_outputs
from edgepose.errors import InputError, VerificationError

if TYPE_CHECKING:
    from edgepose.conversion.report.summary import Report


@click.command()
@click.argument("model", type=PATH, required=False)
@click.option(
    "-o",
    "--output",
    type=OutputPath(ONNX, ENGINE),
    required=True,
    metavar="OUT.engine|OUT.onnx",
    help="The file to write.",
)
@click.option(
    "--precision",
    metavar="fp32|fp16|int8|auto",
    help="The default is fp16, int8 for an INT8 file, or fp32 for an end-to-end .onnx file. "
    "auto builds int8 and fp16, and keeps the faster.",
)
@click.option("--size", metavar="HxW|N", help="A fixed input size, or the long side of one that fits the frame.")
@click.option("--stages", type=int, help="Truncate a DS-Hourglass checkpoint to this many stages.")
@click.option("--batch", type=int, help="The maximum batch size of a top-down model, in people.")
@click.option("--calib", type=PATH, metavar="IMAGES", help="INT8 calibration data: a directory, video or COCO file.")
@click.option("--scales", type=PATH, help="The INT8 scale table to use or write. The default is OUT.scales.json.")
@click.option("--dla", type=int, metavar="CORE", help="Build for this DLA core.")
@click.option(
    "--recipe",
    type=PATH,
    multiple=True,
    metavar="FILE|NAME",
    help="A TOML recipe for a device or a model. May be repeated.",
)
@click.option("--tolerance", type=float, help="The maximum OKS loss, in percent.")
@click.option("--workspace", type=int, metavar="MB", help="The maximum size of TensorRT's workspace.")
@click.option("--check-images", type=PATH, metavar="IMAGES", help="Also verify on this directory, video or COCO file.")
@images_option
@click.option("--verify/--no-verify", default=True, help="Skip verification only for untrained networks.")
@click.option("--weights", type=PATH, help="The state dict, when MODEL is package.module:function.")
@click.option("--trust", is_flag=True, help="Open a TorchScript or torch.export file, which can run code as it loads.")
@click.option("--skeleton", help="A built-in name, such as coco17 or halpe26, or a JSON file.")
@click.option("--offset-scale", type=float, help="For a plain state dict: half the size of the training crop.")
@click.option("--tree", metavar="hierarchical|flat", help="For a plain state dict: the tree that it was trained on.")
@click.option(
    "--refinement", metavar="plain|dark|udp", help="For an HRNet checkpoint: the decoding it was trained for."
)
@click.option(
    "--separate-files",
    is_flag=True,
    help="Write a cascade as two ordinary ONNX files: OUT.onnx, the pose network, and OUT.detector.onnx.",
)
@click.option("--end-to-end", is_flag=True, help="Write one graph that takes a frame and outputs final poses.")
@click.option("--frame", metavar="HxW|1080p|4k", help="With --end-to-end: the size of every frame.")
@click.option("--max-people", type=int, metavar="N", help="With --end-to-end: the number of rows. The default is 20.")
@click.option("--float-input", is_flag=True, help="With --end-to-end: take float32 NCHW frames, as DeepStream needs.")
@click.option("--threshold", type=float, metavar="SCORE", help="With --end-to-end: the lowest person score to output.")
@click.option(
    "--detector",
    type=PATH,
    metavar="FILE|NAME",
    help="With --end-to-end: a top-down model's detector. For people, the default is 'bundled'.",
)
@click.option("--detector-recipe", type=PATH, metavar="FILE|NAME", help="A TOML recipe that describes the detector.")
@click.option(
    "--report", "page_path", type=OutputPath(PAGE), metavar="OUT.html", help="Write the report as a web page."
)
@json_option
def convert(page_path: Path | None, json_path: Path | None, **options: Any) -> None:
    """Convert a model to an ONNX file or a TensorRT engine, and verify its poses.

    MODEL is a checkpoint, an ONNX file, an MMDeploy SDK directory or a pulled name. With --recipe it may be any
    PyTorch network: package.module:function, or a TorchScript or torch.export file. The default is the bundled model.
    """
    from edgepose.conversion.convert import convert as convert_model
    from edgepose.model_files.onnx_file import get_detector_path
    from edgepose.model_files.paths import list_model_files, resolve_model_path

    if options["threshold"] is not None and not options["end_to_end"]:
        raise InputError("--threshold requires --end-to-end; add that, or remove it")
    output = options["output"]
    detector_output = get_detector_path(output) if options["separate_files"] else None
    inputs = [
        *list_model_files(resolve_model_path(options["model"])),
        *(list_model_files(resolve_model_path(options["detector"])) if options["detector"] else ()),
        options["detector_recipe"],
        options["weights"],
        options["scales"],
        *options["recipe"],
    ]
    media_inputs = list_media_inputs([options["calib"], options["check_images"]], options["images"])
    sidecar_paths = [
        Path(f"{output}.json"),
        None if options["scales"] else output.parent / f"{output.stem}.scales.json",
    ]
    check_outputs([output, detector_output, page_path, json_path], itertools.chain(inputs, media_inputs))
    for path in (page_path, json_path):
        check_outputs([path, *sidecar_paths] if path else [], [])
    try:
        result = convert_model(**options)
    except VerificationError as error:
        if error.report is not None and (page_path or json_path):
            _write_reports(error.report, page_path, json_path, [])
        raise
    written_lines = [f"wrote {path}" for path in (result.detector_output, output) if path is not None]
    _write_reports(result, page_path, json_path, [*result.lines(), *written_lines])


def _write_reports(result: Report, page_path: Path | None, json_path: Path | None, lines: list[str]) -> None:
    from edgepose.conversion.report.page import render_report_page

    if page_path is not None:
        write_bytes(page_path, render_report_page(result).encode(errors="replace"))
    write_report(result.to_dict(), lines, json_path)
