"""The scale table, which has all the data needed to convert a model to INT8 again without images."""

from __future__ import annotations

import hashlib
import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Iterable, Mapping

from onnx import ModelProto

from edgepose._system.files import read_json
from edgepose.core.networks import Networks
from edgepose.errors import InputError
from edgepose.graph import editing
from edgepose.graph.models import Graphs

FORMAT_VERSION = 2
_FORMAT_KEY = "edgepose_scales"
_INHERITED_KEY_PREFIX = "edgepose_weights_key:"


@dataclass(frozen=True)
class ScaleTable:
    """docs/formats.md describes each field."""

    weights: str
    preprocessing: str
    images: str
    image_count: int
    scales: dict[str, float]
    channel_gains: dict[str, list[float]]
    input_means: dict[str, list[float]]
    fp32_nodes: list[str]
    tolerance: float = 0.0
    fp16_layers: list[str] = field(default_factory=list)
    layer_costs: dict[str, float] = field(default_factory=dict)
    refiner: ScaleTable | None = None  # of a cascade, whose finder the other fields describe

    @property
    def parts(self) -> Networks[ScaleTable]:
        return Networks(self, self.refiner)

    def get_mismatch_reason(self, graphs: Graphs) -> str | None:
        """Return why the table does not match `graphs`, or None if it does."""
        if len(graphs) != len(self.parts):
            return "the weights have changed"
        # Check pre-processing first: normalisation is folded into the weights, so it changes both keys.
        if [part.preprocessing for part in self.parts] != [*map(compute_preprocessing_key, graphs)]:
            return "the pre-processing (size, colour order or normalisation) has changed"
        return (
            None
            if [part.weights for part in self.parts] == [*map(compute_weights_key, graphs)]
            else "the weights have changed"
        )

    def to_json(self) -> str:
        """Serialise with one field per line, which is compact and readable in a diff."""
        fields = {_FORMAT_KEY: FORMAT_VERSION, **asdict(self)}
        return (
            "{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(value)}" for name, value in fields.items()) + "\n}\n"
        )

    @classmethod
    def load(cls, path: Path) -> ScaleTable:
        document = read_json(path)
        if not is_scale_table(document):
            raise InputError(f"{path} is not an edgepose scale table; name another file")
        try:
            if document.pop(_FORMAT_KEY) > FORMAT_VERSION:
                raise InputError(f"{path} has a newer format than this edgepose reads; upgrade it")
            return cls._from_dict(document)
        except (TypeError, ValueError, AttributeError, OverflowError) as error:
            raise InputError(f"{path} is a corrupt scale table ({error}); delete it and calibrate again") from error

    @classmethod
    def _from_dict(cls, document: dict[str, Any]) -> ScaleTable:
        pose_document = document.pop("refiner", None)
        table = cls(**document, refiner=None if pose_document is None else cls._from_dict(pose_document))
        positive = [*table.scales.values(), *(gain for gains in table.channel_gains.values() for gain in gains)]
        means = [mean for means in table.input_means.values() for mean in means]
        if not all(0 < value < math.inf for value in positive) or not all(map(math.isfinite, means)):
            raise ValueError("scales and channel_gains must be positive and finite, and input_means must be finite")
        return table


def is_scale_table(document: Any) -> bool:
    return isinstance(document, Mapping) and _FORMAT_KEY in document


def compute_weights_key(model: ModelProto) -> str:
    """Return a SHA-256 digest of the weights and topology of `model`, or the key that it inherited."""
    digest = _hash_graph(model)
    return editing.get_metadata(model).get(_INHERITED_KEY_PREFIX + digest, digest)


def inherit_weights_keys(model: ModelProto, pairs: Iterable[tuple[ModelProto, ModelProto]]) -> None:
    """Record in `model` that the rewritten graph of each (original, rewritten) in `pairs` has the original's key.

    Each record is stored under the rewritten graph's own digest, so a later change of weights invalidates it.
    """
    for original, rewritten in pairs:
        editing.set_metadata(model, _INHERITED_KEY_PREFIX + _hash_graph(rewritten), compute_weights_key(original))


def _hash_graph(model: ModelProto) -> str:
    """Hash the weights, the topology and the names of `model`. Scales are keyed by tensor name."""
    digest = hashlib.sha256()
    constants = editing.get_constants(model)
    for node in model.graph.node:
        digest.update(repr((node.op_type, node.name, *node.output)).encode())
        for name in node.input:
            digest.update(constants[name].tobytes() if name in constants else name.encode())
    return digest.hexdigest()


def compute_preprocessing_key(model: ModelProto) -> str:
    """Return a SHA-256 digest of the pre-processing settings of `model`.

    It includes the long side, which sets the scale of people, but not the input's aspect ratio or batch size.
    """
    spec = editing.read_spec(model)
    settings = (
        max(spec.input_size), spec.color, spec.mean, spec.std, spec.pad_value, spec.interpolation,
        None if spec.multi_person else (spec.box_padding, spec.guide_limits),
    )  # fmt: skip
    return hashlib.sha256(json.dumps(settings).encode()).hexdigest()
