"""Import of a third-party ONNX graph, and inference of its spec."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Mapping, Sequence

import cv2
import numpy as np
from onnx import ModelProto

from edgepose.core.arrays import Array, Shape, Size
from edgepose.core.skeletons import load_skeleton
from edgepose.core.spec import DEFAULT_BATCH, ModelSpec, parse_size
from edgepose.decoders import FAMILIES, create_spec, get_family
from edgepose.decoders.base import Signature
from edgepose.errors import InputError, ModelError
from edgepose.graph import canonical_form, editing
from edgepose.graph.batch import convert_to_batch_size_one, get_fixed_batch_size, tile_input_to_batch
from edgepose.graph.dequantise import get_output_quantisation_step
from edgepose.graph.probes import compute_outputs, get_output_shapes
from edgepose.graph.rewrites import REWRITES
from edgepose.graph.rewrites.detrpose import bind_target_sizes
from edgepose.graph.rewrites.selection import read_selection_settings
from edgepose.model_files.paths import SAMPLES_DIRECTORY
from edgepose.model_files.recipes import check_description, list_built_in_recipes

_MAX_SCORE_STEP = 0.5


@dataclass(frozen=True)
class ThirdPartyModel:
    """An imported model. Both graphs take float NCHW input, and return what the spec's decoder expects."""

    spec: ModelSpec
    graph: ModelProto
    original: ModelProto  # with its original NMS and batch size, as the verification reference
    output_names: Sequence[str]  # the file's outputs that are used
    precision: str  # of the file
    warnings: Sequence[str]


def read_third_party_model(
    model: ModelProto, recipe: Mapping[str, Any], source: object, sdk: Mapping[str, Any], fallback_size: Any = None
) -> ThirdPartyModel:
    """Import `model`. `recipe` overrides the values from the SDK directory (`sdk`) and from the file's metadata.

    `fallback_size` is used if none of them specifies an input size.
    """
    check_description(recipe)
    bind_target_sizes(model)
    canonical_form.drop_weight_inputs(model, source)
    if "outputs" in recipe:
        canonical_form.select_outputs(model, recipe["outputs"], source)
    editing.convert_constants_to_initializers(model)
    precision = canonical_form.get_stored_precision(model)
    score_step = get_output_quantisation_step(model)
    is_nhwc = canonical_form.has_nhwc_input(model)
    uint8_normalisation = {"mean": (0.0,) * 3, "std": (1 / 255,) * 3} if canonical_form.has_integer_input(model) else {}
    model = canonical_form.canonicalize_graph(model)
    names = [output.name for output in model.graph.output]

    inferred_values = _infer_recipe_values(model, source, sdk, recipe)
    values = {**inferred_values, **uint8_normalisation, **recipe}
    decoder_class = get_family(values["decoder"])
    size = editing.get_fixed_input_size(model)
    if decoder_class.resizing_rewrite and size is not None:
        model = REWRITES[decoder_class.resizing_rewrite](model)
        values.setdefault("size", editing.get_fixed_input_size(model) or size[0])
    values.setdefault("size", editing.get_fixed_input_size(model) or fallback_size or decoder_class.default_size)
    if values["size"] is None:
        raise ModelError(f"{source} has a dynamic input size; set size in the recipe to its training size")
    if size is not None and not decoder_class.resizing_rewrite:  # the graph already runs at this size
        values.setdefault("size_multiple", int(np.gcd.reduce([*size, create_spec(values["decoder"]).size_multiple])))
    if decoder_class.layout_rewrite:
        values = {**read_selection_settings(model), **values}
    spec = _check_input_size(build_spec_from_recipe(values), model, source)
    if is_nhwc and decoder_class.has_map_outputs:
        model = canonical_form.convert_outputs_to_nchw(model, spec.input_size)

    shapes = get_output_shapes(model, spec.input_size)
    keypoint_count = decoder_class.joints_in(shapes)
    if keypoint_count is not None and "skeleton" not in values:
        spec = replace(spec, skeleton=decoder_class.select_skeleton(keypoint_count, f"{source} {values.get('origin')}"))
    if not spec.multi_person and not get_fixed_batch_size(model):
        spec = replace(spec, max_batch=DEFAULT_BATCH)
    editing.store_spec(model, spec)
    graph, original = _apply_import_rewrites(model, spec)
    if not decoder_class(editing.read_spec(graph)).fits(get_output_shapes(graph, spec.input_size)):
        raise ModelError(
            f"{source} gives outputs of shapes {list(shapes)}, which are not {spec.decoder} outputs for "
            f"{len(spec.skeleton)} keypoints; "
            f"{_suggest_decoder(shapes, inferred_values.get('decoder') if recipe else None)}"
        )
    mismatch = (
        decoder_class(spec).describe_misfit(_run_sample_image(graph, spec)) if decoder_class.checks_values else None
    )
    if mismatch is not None:
        raise ModelError(f"{source} does not give {spec.decoder} outputs: {mismatch}; check the recipe's decoder")

    warnings = []
    if score_step > _MAX_SCORE_STEP and spec.multi_person:
        warnings.append(
            f"the INT8 scores of {source} have collapsed: they share one scale with the coordinates and are rounded to "
            f"steps of {score_step:.2g}, so other runtimes detect no one; "
            "edgepose uses its weights without that rounding"
        )
    return ThirdPartyModel(editing.read_spec(graph), graph, original, names, precision, warnings)


def _run_sample_image(graph: ModelProto, spec: ModelSpec) -> list[Array]:
    """Return the outputs of `graph`, which takes float NCHW, for an image of one person."""
    image: Any = cv2.imread(str(SAMPLES_DIRECTORY / "astronaut.jpg"))
    order, mean, std = spec.normalisation()
    normalised = (cv2.resize(image, spec.input_size[::-1])[..., order] - np.array(mean)) / std
    batch = np.repeat(normalised.transpose(2, 0, 1)[None], get_fixed_batch_size(graph) or 1, axis=0)
    return compute_outputs(graph, batch.astype(np.float32))


def build_spec_from_recipe(values: Mapping[str, Any]) -> ModelSpec:
    """Build a spec from a recipe's `[model]` `values`, which must include `decoder` and `size`."""
    fields: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in values.items()
    }
    for name in ("size", "outputs", "origin"):
        fields.pop(name, None)
    if "skeleton" in fields:
        fields["skeleton"] = load_skeleton(fields["skeleton"])
    spec = create_spec(architecture="foreign", **fields)
    if max(spec.mean) > 1:
        raise InputError(f"mean {list(spec.mean)} is for pixel values from 0 to 255; divide mean and std by 255")
    height, width = parse_size(values["size"])
    if not spec.multi_person and (height % spec.size_multiple or (width or height) % spec.size_multiple):
        spec = replace(spec, size_multiple=1)
    return spec.resized(values["size"])


def _check_input_size(spec: ModelSpec, model: ModelProto, source: object) -> ModelSpec:
    size = editing.get_fixed_input_size(model)
    if size is not None:
        require_exported_size(spec, size, source)
    return spec


def require_exported_size(spec: ModelSpec, size: Size, source: object) -> None:
    if spec.input_size != size or spec.fit_to_frame:
        raise ModelError(f"{source} was exported for {size[0]}x{size[1]} only; export it again for another size")


def _infer_recipe_values(
    model: ModelProto, source: object, sdk: Mapping[str, Any], recipe: Mapping[str, Any]
) -> dict[str, Any]:
    outputs = model.graph.output
    size = editing.get_fixed_input_size(model)
    shapes = [*map(editing.get_declared_shape, outputs)]
    operators = {node.op_type for node in model.graph.node}
    signature = Signature(
        source, editing.get_metadata(model), size, shapes, operators, [output.name for output in outputs]
    )
    # A static size in the graph is more reliable than the size in the SDK directory.
    sdk_values = {name: value for name, value in sdk.items() if name != "size" or size is None}
    for decoder, decoder_class in FAMILIES.items():
        values = decoder_class.recognise(signature)
        if values is not None:
            return {"decoder": decoder, **values, **(sdk_values if sdk.get("decoder") == decoder else {})}
    if "decoder" not in {**sdk_values, **recipe}:
        raise ModelError(
            f"{source} was not made by edgepose, and does not specify a decoder; pass `recipe` with a file whose "
            f"[model] decoder is one of {', '.join(FAMILIES)}, or with a built-in recipe's name, such as tinypose"
        )
    return sdk_values


def _apply_import_rewrites(model: ModelProto, spec: ModelSpec) -> tuple[ModelProto, ModelProto]:
    decoder_class = get_family(spec.decoder)
    original = tile_input_to_batch(model)
    for key in decoder_class.import_rewrites:
        model = REWRITES[key](model)
    model = convert_to_batch_size_one(model, spec.input_size)
    if decoder_class.layout_rewrite:
        model, original = map(REWRITES[decoder_class.layout_rewrite], (model, original))
    return model, original


def _suggest_decoder(shapes: Sequence[Shape], inferred_decoder: str | None) -> str:
    if inferred_decoder is not None:
        return f"its metadata or outputs identify a {inferred_decoder} model, so remove the recipe"
    advice = "check the recipe's decoder, skeleton and outputs"
    for outputs_hint, outputs in (("", shapes), (" and outputs = [-1]", shapes[-1:])):
        for decoder, decoder_class in FAMILIES.items():
            keypoint_count = decoder_class.joints_in(outputs)
            if keypoint_count is not None:
                advice += f' (decoder = "{decoder}"{outputs_hint} would fit, with {keypoint_count} keypoints)'
                names = " or ".join(list_built_in_recipes(decoder))
                return f"{advice}; the built-in recipe {names} has that decoder" if names else advice
    return advice
