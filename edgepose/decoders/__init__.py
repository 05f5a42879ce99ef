"""The registry of families, each of which decodes one output format. Numba is imported only on first use."""

from __future__ import annotations

from typing import Any

from edgepose.core.spec import END_TO_END_DECODER, ModelSpec
from edgepose.decoders.base import Family
from edgepose.decoders.centroid.family import Centroid
from edgepose.decoders.centroid.person_detector import PersonDetectorFamily
from edgepose.decoders.end_to_end import EndToEnd
from edgepose.decoders.heatmap import Heatmap
from edgepose.decoders.mmdeploy import MMDetection, Rtmo
from edgepose.decoders.paf.family import Paf, TrtPose
from edgepose.decoders.pose_network import PoseNetworkFamily
from edgepose.decoders.regression import DetrPose, MoveNet, RfDetr
from edgepose.decoders.simcc import SimCC
from edgepose.decoders.yolo import YoloPose
from edgepose.decoders.yolox import Yolox
from edgepose.errors import ModelError

FAMILIES: dict[str, type[Family]] = {
    "centroid": Centroid,
    "finder": PersonDetectorFamily,
    "refiner": PoseNetworkFamily,
    "movenet": MoveNet,  # before "heatmap", which an error would otherwise suggest for its 4D output
    "detrpose": DetrPose,
    "rfdetr": RfDetr,
    "paf": Paf,
    "trt_pose": TrtPose,
    "heatmap": Heatmap,
    "simcc": SimCC,
    "yolo": YoloPose,
    "yolox": Yolox,
    "mmdet": MMDetection,
    "rtmo": Rtmo,
}


def get_family(decoder: str) -> type[Family]:
    if decoder == END_TO_END_DECODER:  # not in FAMILIES, which lists the decoders for a recipe
        return EndToEnd
    if decoder not in FAMILIES:
        raise ModelError(
            f"decoder {decoder!r} is unknown; use one of {', '.join(FAMILIES)}, or add its family to edgepose.FAMILIES"
        )
    return FAMILIES[decoder]


def create_spec(decoder: str, **values: Any) -> ModelSpec:
    """Create a `ModelSpec` for `decoder` from its family's defaults, overridden by `values`."""
    return ModelSpec(**{"decoder": decoder, **get_family(decoder).defaults, **values})
