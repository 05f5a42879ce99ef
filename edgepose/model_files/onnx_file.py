"""Read edgepose's ONNX files without the onnx package, which the base install lacks.

A model with several graphs is one file: the additional graphs are embedded in the first one's metadata.
"""

from __future__ import annotations

import base64
import functools
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Mapping, Sequence

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from edgepose.core.networks import Networks
from edgepose.core.spec import END_TO_END_DECODER, ONNX_METADATA_KEY, ModelSpec
from edgepose.errors import ModelError, get_first_line

BFLOAT16_KEY = "edgepose.bfloat16"  # marks a graph that was verified in bfloat16 on this machine
_EMBEDDED_KEY_PREFIX = "edgepose.graph."
_POSE_GRAPH_NAME = "refiner"


@functools.lru_cache(maxsize=None)
def _get_model_message_class() -> Any:
    """Return a ModelProto class that declares only the metadata. The other fields pass through unparsed."""
    file = descriptor_pb2.FileDescriptorProto(name="metadata.proto")
    field = descriptor_pb2.FieldDescriptorProto
    entry = file.message_type.add(name="Entry")
    model = file.message_type.add(name="Model")
    for field_number, name in enumerate(("key", "value"), 1):
        entry.field.add(name=name, number=field_number, type=field.TYPE_BYTES, label=field.LABEL_OPTIONAL)
    model.field.add(name="metadata", number=14, type=field.TYPE_MESSAGE, type_name=".Entry", label=field.LABEL_REPEATED)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Model"))


@dataclass(frozen=True)
class OnnxNetwork:
    graph: bytes  # an ONNX file with nothing embedded
    metadata: Mapping[str, str]
    embedded: Mapping[str, bytes]
    source: object  # names the file in errors

    @classmethod
    def parse(cls, data: bytes, source: object = "the model") -> OnnxNetwork:
        metadata = {}
        embedded = {}
        try:
            model = _get_model_message_class().FromString(data)
            for index, entry in reversed(list(enumerate(model.metadata))):
                key = entry.key.decode(errors="replace")
                if key.startswith(_EMBEDDED_KEY_PREFIX):
                    embedded[key[len(_EMBEDDED_KEY_PREFIX) :]] = zlib.decompress(base64.b64decode(entry.value))
                    del model.metadata[index]
                else:
                    metadata[key] = entry.value.decode(errors="replace")
        except (DecodeError, ValueError, zlib.error) as error:
            raise ModelError(f"{source} is truncated or not a valid ONNX file ({get_first_line(error)})") from error
        if embedded:  # readers recognise ONNX by its first fields, so the metadata must stay last
            metadata_message = _get_model_message_class()(metadata=model.metadata).SerializeToString()
            model.ClearField("metadata")
            data = model.SerializeToString() + metadata_message
        return cls(data, metadata, embedded, source)

    @functools.cached_property
    def spec(self) -> ModelSpec:
        return ModelSpec.from_onnx_metadata(self.metadata, self.source)


def get_detector_path(pose_path: Path) -> Path:
    """Return the path of the detector's file, for a cascade that is written as two ONNX files."""
    return pose_path.with_name(f"{pose_path.stem}.detector{pose_path.suffix}")


def has_edgepose_metadata(data: bytes) -> bool:
    return ONNX_METADATA_KEY.encode() in data


def is_end_to_end_file(data: bytes, source: object) -> bool:
    """Return whether the edgepose ONNX file `data` is end-to-end. The search spares other files a full parse."""
    return END_TO_END_DECODER.encode() in data and OnnxNetwork.parse(data, source).spec.is_end_to_end


def embed_graphs(graph: bytes, embedded: Mapping[str, bytes], level: int = 6) -> bytes:
    """Append the `embedded` graphs to `graph`'s metadata. zlib checksums each, even at `level` 0, the fastest."""
    metadata_message = _get_model_message_class()()
    for name, data in embedded.items():
        metadata_message.metadata.add(
            key=(_EMBEDDED_KEY_PREFIX + name).encode(), value=base64.b64encode(zlib.compress(data, level))
        )
    return graph + bytes(metadata_message.SerializeToString())  # protobuf merges concatenated messages


def pack_graphs(graphs: Sequence[bytes], level: int = 6) -> bytes:
    """Pack `graphs` into one ONNX file: one network, or a person detector and a pose network."""
    networks = Networks.from_iterable(graphs)
    return embed_graphs(networks.first, {} if networks.pose is None else {_POSE_GRAPH_NAME: networks.pose}, level)


def parse_networks(data: bytes, source: object) -> Networks[OnnxNetwork]:
    first = OnnxNetwork.parse(data, source)
    pose_graph = first.embedded.get(_POSE_GRAPH_NAME)
    return Networks(first, None if pose_graph is None else OnnxNetwork.parse(pose_graph, source))
