"""Engine files: a TensorRT plan, with its metadata in NAME.engine.json. A two-stage model has a second plan."""

from __future__ import annotations

import hashlib
import json
import shlex
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Sequence

from edgepose._system.files import read_bytes, read_json, write_files_atomically
from edgepose.core.networks import Networks
from edgepose.core.spec import ModelSpec
from edgepose.errors import EngineMismatchError, ModelError
from edgepose.model_files.tensors import NetworkTensors

PLAN_SUFFIX = ".cached-plan"  # of an entry in the engine cache
_JSON_FIELDS = ("tensorrt", "gpu", "dla_core", "verified", "inputs", "outputs")


def get_metadata_path(plan_path: Path) -> Path:
    return plan_path.with_name(plan_path.name + ".json")


def get_pose_plan_path(plan_path: Path) -> Path:
    return plan_path.with_name(f"{plan_path.stem}.refiner{plan_path.suffix}")


def get_rebuild_hint(path: object) -> str:
    if isinstance(path, Path) and path.suffix == PLAN_SUFFIX:
        return "delete that file, and it is built again at the next start"
    return f"rebuild it on this machine with `edgepose convert MODEL.onnx -o {shlex.quote(str(path))}`"


@dataclass(frozen=True)
class DlaPlacement:
    layers: int
    gpu_layers: int  # those that the DLA cannot run
    subgraphs: int  # the minimum number of contiguous DLA subgraphs


@dataclass(frozen=True)
class Engine:
    plan: bytes
    spec: ModelSpec
    inputs: Sequence[str]  # in the graph's order, which TensorRT does not promise to keep
    outputs: Sequence[str]
    tensorrt: str
    gpu: str | None  # None if it was built without a GPU, as TensorRT-RTX allows
    verified: bool = False  # whether the plan itself ran and matched its source
    dla_core: int | None = None  # None unless it is a DLA engine
    dla_placement: DlaPlacement | None = None
    source: object = "the engine"  # names it in errors
    tensors: NetworkTensors | None = None  # None if the stored metadata lacks them

    @classmethod
    def from_metadata(cls, stored: Any, plan: bytes, source: Path) -> Engine:
        """Combine `plan` with `stored`, the result of `to_metadata()`. `source` names the engine in errors."""
        spec = ModelSpec.from_stored(stored["spec"], get_metadata_path(source))
        placement = DlaPlacement(**stored["dla_placement"]) if stored.get("dla_placement") else None
        tensors = NetworkTensors.from_dict(stored["tensors"]) if stored.get("tensors") else None
        fields = {name: stored[name] for name in _JSON_FIELDS}
        return cls(plan, spec, dla_placement=placement, source=source, tensors=tensors, **fields)

    def to_metadata(self) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in _JSON_FIELDS},
            "dla_placement": self.dla_placement and asdict(self.dla_placement),
            "tensors": self.tensors and self.tensors.to_dict(),
            "plan_bytes": len(self.plan),
            "plan_sha256": hashlib.sha256(self.plan).hexdigest(),
            "spec": self.spec.to_dict(),
        }


def save_engines(engines: Sequence[Engine], path: Path) -> None:
    """Write the plans and metadata of `engines` at `path`: one engine, or a detector's and a pose network's."""
    networks = Networks.from_iterable(engines)
    metadata = networks.first.to_metadata()
    files = {path: networks.first.plan}
    if networks.pose is not None:
        metadata["refiner"] = {"file": get_pose_plan_path(path).name, **networks.pose.to_metadata()}
        files[get_pose_plan_path(path)] = networks.pose.plan
    files[get_metadata_path(path)] = f"{json.dumps(metadata, indent=1)}\n".encode()
    write_files_atomically(files)


def load_engines(path: Path) -> Networks[Engine]:
    metadata_path = get_metadata_path(path)
    read_bytes(path, ModelError, 1)
    if not metadata_path.exists():
        raise ModelError(f"{path} has no {metadata_path.name} beside it; copy both files, or {get_rebuild_hint(path)}")
    stored = read_json(metadata_path, ModelError)
    try:
        first = _load_engine(stored, path, path)
        if "refiner" not in stored:
            return Networks(first)
        stored_path = path.with_name(stored["refiner"]["file"])
        # The files may have been renamed together.
        pose_path = get_pose_plan_path(path) if get_pose_plan_path(path).exists() else stored_path
        return Networks(first, _load_engine(stored["refiner"], pose_path, path))
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise ModelError(f"{metadata_path} does not describe an engine; {get_rebuild_hint(path)}") from error


def _load_engine(stored: Any, path: Path, source: Path) -> Engine:
    plan = read_bytes(path, ModelError)
    metadata_path = get_metadata_path(source)
    engine = Engine.from_metadata(stored, plan, source)
    expected_bytes = int(stored["plan_bytes"])
    if len(plan) < expected_bytes:
        raise ModelError(f"{path} is truncated ({len(plan):,} of {expected_bytes:,} bytes); copy it again")
    if hashlib.sha256(plan).hexdigest() != stored["plan_sha256"]:
        raise ModelError(f"{path} is damaged, or is not the plan that {metadata_path.name} describes; copy both again")
    return engine


def check_build_target(source: object, built_for: str | None, available: str) -> None:
    """Raise `EngineMismatchError` unless `built_for`, a TensorRT version or GPU, is None or equals `available`."""
    if built_for not in (None, available):
        raise EngineMismatchError(
            f"{source} was built for {built_for}, but this machine has {available}; {get_rebuild_hint(source)}"
        )
