"""The models that `edgepose pull` knows by name, and where pulled models are kept."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from edgepose._system.cache import get_cache_directory

_MMPOSE = "https://download.openmmlab.com/mmpose/v1/projects"
_RTMPOSE = f"{_MMPOSE}/rtmposev1/onnx_sdk/rtmpose"
_RTMO = f"{_MMPOSE}/rtmo/onnx_sdk/rtmo"
_YOLOX = "https://github.com/Megvii-BaseDetection/YOLOX/releases/download/0.1.1rc0/yolox"
_BODY7 = "AI Challenger, COCO, CrowdPose, MPII, sub-JHMDB, Halpe and PoseTrack18"
# Maps a URL prefix to its mirror's. This one belongs to rtmlib's author, and is pinned to one revision.
MIRRORS = {_MMPOSE: "https://huggingface.co/Tau-J/RTMPose/resolve/cd4d7095f5cfc9cfc4f46289bee91ea4a1e1d9fd"}


class ZooModel(NamedTuple):
    purpose: str
    megabytes: int  # roughly; the server gives the exact size
    url: str
    training_data: str = _BODY7

    @property
    def licence(self) -> str:
        return f"Apache-2.0 for the code; the weights' training data ({self.training_data}) has its own terms"

    @property
    def sha256(self) -> str | None:
        return PINNED_SHA256.get(self.url)

    @property
    def mirror_urls(self) -> list[str]:
        return [self.url.replace(prefix, MIRRORS[prefix], 1) for prefix in MIRRORS if self.url.startswith(prefix)]


ZOO = {
    "rtmo-s": ZooModel(
        "everyone in a frame, 17 keypoints", 40, f"{_RTMO}-s_8xb32-600e_body7-640x640-dac2bf74_20231211.zip"
    ),
    "rtmo-m": ZooModel(
        "everyone in a frame, 17 keypoints", 90, f"{_RTMO}-m_16xb16-600e_body7-640x640-39e78cc4_20231211.zip"
    ),
    "rtmpose-t": ZooModel(
        "top-down, 17 keypoints", 13, f"{_RTMPOSE}-t_simcc-body7_pt-body7_420e-256x192-026a1439_20230504.zip"
    ),
    "rtmpose-s": ZooModel(
        "top-down, 17 keypoints", 20, f"{_RTMPOSE}-s_simcc-body7_pt-body7_420e-256x192-acd4a1ef_20230504.zip"
    ),
    "rtmpose-m": ZooModel(
        "top-down, 17 keypoints", 50, f"{_RTMPOSE}-m_simcc-body7_pt-body7_420e-256x192-e48f03d0_20230504.zip"
    ),
    "rtmpose-m-halpe26": ZooModel(
        "top-down, 26 keypoints", 50, f"{_RTMPOSE}-m_simcc-body7_pt-body7-halpe26_700e-256x192-4d3e73dd_20230605.zip"
    ),
    "rtmpose-m-hand": ZooModel(
        "top-down, a hand's 21 keypoints",
        50,
        f"{_RTMPOSE}-m_simcc-hand5_pt-aic-coco_210e-256x256-74fb594_20230320.zip",
        "Hand5, AI Challenger and COCO",
    ),
    "dwpose-m": ZooModel(
        "top-down, 133 keypoints",
        70,
        f"{_RTMPOSE}-m_simcc-ucoco_dw-ucoco_270e-256x192-c8b76419_20230728.zip",
        "COCO-WholeBody and UBody",
    ),
    "rtmdet-nano-hand": ZooModel(
        "a detector of hands",
        4,
        f"{_MMPOSE}/rtmposev1/onnx_sdk/rtmdet_nano_8xb32-300e_hand-267f9c8f.zip",
        "OneHand10K and other data sets of hands",
    ),
    "yolox-nano": ZooModel("a detector of people", 4, f"{_YOLOX}_nano.onnx", "COCO"),
    "yolox-s": ZooModel("a detector of people", 40, f"{_YOLOX}_s.onnx", "COCO"),
}
# The makers publish no hashes. These are the ones that third parties pin for the same files.
PINNED_SHA256 = {
    ZOO["rtmo-s"].url: "3da7ad88b209f9da8be87ba5c325610639af04de3b5c8a96649b98cd9e2848a2",
    ZOO["rtmo-m"].url: "6b9d3be1323cc030444f731bbe593ea61f59b9481e23da2f8b60cb4b72136e16",
    ZOO["rtmpose-t"].url: "937003a70832d9cc34ea16927f504792f3133e92dda1b9c626236bbbe9e805cb",
    ZOO["rtmdet-nano-hand"].url: "9c0370a43c02b2fe42b4382aba7383d97cfa3ed35623b655cac4f0c25cfde402",
    ZOO["rtmpose-m"].url: "f7fbb6c5c11a1bb70f3d445e4ddec5d144ea89ad5649c081ef976f9b24a0b741",
    ZOO["dwpose-m"].url: "a4e4d56e9dc043e2171c73f5918f334509a47fde60182c1961370c7160334ac0",
}


def get_pulled_model_directory(name: str) -> Path:
    return get_cache_directory() / "models" / name
