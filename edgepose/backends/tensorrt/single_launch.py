"""The cascade as one CUDA graph: letterbox, detector, boxes, NMS, crops, pose network and keypoints."""

from __future__ import annotations

import collections

import numpy as np

from edgepose.backends.runner import CascadeResult, FusedCascade
from edgepose.backends.tensorrt.cuda_buffer import CudaBuffer
from edgepose.backends.tensorrt.cuda_device import get_cuda_device
from edgepose.backends.tensorrt.cuda_extraction import KeypointPostprocessor
from edgepose.backends.tensorrt.device_runner import DeviceRunner
from edgepose.backends.tensorrt.execution_contexts import pad_batch_size
from edgepose.core.arrays import Pixels
from edgepose.core.frames import DeviceFrame, UploadedFrame
from edgepose.core.letterbox import Letterbox
from edgepose.core.poses import MAX_PEOPLE, Poses
from edgepose.core.yuv import YuvFrame
from edgepose.decoders.centroid.person_detector import BOX_DISTANCE_SCALE, MAX_LOG_BOX_DISTANCE, PersonDetectorFamily
from edgepose.decoders.extracts import DecodedKeypoints

_BOX_FIELDS = 5  # `Box` in cuda/boxes.cuh
_HISTORY_FRAMES = 8  # the batch fits the largest person count of this many frames


def supports_single_launch(detector: DeviceRunner, pose_network: DeviceRunner) -> bool:
    """Return whether the kernels implement every step for `detector` and `pose_network`."""
    spec = pose_network.spec
    return (
        detector.spec.decoder == "finder"
        and detector.cuda_inputs is not None
        and PersonDetectorFamily(detector.spec).fits([buffer.array.shape for buffer in detector.output_buffers])
        and isinstance(pose_network.postprocessor, KeypointPostprocessor)
        and (spec.interpolation, spec.small_inputs) == ("linear", ())
        and spec.refinement != "udp"
    )


class SingleLaunch(FusedCascade):
    """Both networks on the detector's stream, in the two runners' buffers and execution contexts.

    `candidate_threshold`, if not None, overrides the detector's.
    """

    def __init__(
        self, detector: DeviceRunner, pose_network: DeviceRunner, candidate_threshold: float | None = None
    ) -> None:
        self._detector = detector
        self._pose_network = pose_network
        self._device = get_cuda_device()
        self._recent_counts = collections.deque([1], _HISTORY_FRAMES)
        self._graph_key = object()  # the graphs hold the addresses of this instance's buffers
        if candidate_threshold is None:
            candidate_threshold = detector.spec.candidate_threshold
        # A peak must exceed the candidate threshold, whereas it need only reach the caller's.
        self._min_threshold = float(np.nextafter(np.float32(candidate_threshold), np.float32(2)))
        heatmaps = detector.output_buffers[0]
        cell_count = heatmaps.capacity // heatmaps.array.shape[1]
        with self._device.activate_context():
            self._status = CudaBuffer(self._device, (2,), np.int32)
            self._peak_cells = CudaBuffer(self._device, (cell_count,), np.int32)
            self._ranked_boxes = CudaBuffer(self._device, (MAX_PEOPLE, _BOX_FIELDS), np.float32)
            self._detections = CudaBuffer(self._device, (2 + MAX_PEOPLE * _BOX_FIELDS,), np.float32)
        self._header = self._detections.array[:2].view(np.int32)
        self._boxes = self._detections.array[2:].reshape(MAX_PEOPLE, _BOX_FIELDS)

    def load_frame(
        self, frame: Pixels | YuvFrame | DeviceFrame, letterbox: Letterbox, rgb: bool, threshold: float
    ) -> UploadedFrame:
        descriptor_address = self._detector.load_frame(frame, letterbox, rgb, max(threshold, self._min_threshold))
        return UploadedFrame(frame.shape, descriptor_address)

    def run(self, max_crop_count: int) -> CascadeResult | None:
        detector = self._detector
        pose_network = self._pose_network
        expected_count = min(max(self._recent_counts), max_crop_count)
        batch_size = expected_count and pad_batch_size(expected_count, pose_network.spec.max_batch)
        postprocessor = pose_network.postprocessor
        assert isinstance(postprocessor, KeypointPostprocessor)
        downloads = [self._detections]
        if batch_size:
            pose_network.reserve_device_inputs(batch_size)
            postprocessor.reset()
            downloads += postprocessor.results
        key = (self._graph_key, batch_size, detector.context.state, batch_size and pose_network.context.state)
        detector.execute(key, lambda: self._enqueue(batch_size), downloads)

        count, non_finite = self._header.tolist()
        detections = self._boxes[:count].copy()
        boxes = detections[:, :4]
        crop_count = min(count, batch_size, max_crop_count)
        decoded = postprocessor.collect(crop_count) if crop_count else ()
        if non_finite or decoded is None:
            return None
        self._recent_counts.append(count)
        skeleton = pose_network.spec.skeleton
        if isinstance(decoded, DecodedKeypoints):
            keypoints = decoded.keypoints
            poses = Poses(keypoints[..., :2], keypoints[..., 2], decoded.scores, boxes[:crop_count], None, skeleton)
        else:
            poses = Poses.empty(skeleton)
        return CascadeResult(boxes, detections[:, 4], poses)

    def _enqueue(self, batch_size: int) -> None:
        self._enqueue_detection()
        if batch_size:
            self._enqueue_pose_estimation(batch_size)

    def _enqueue_detection(self) -> None:
        detector = self._detector
        inputs = detector.cuda_inputs
        assert inputs is not None
        spec = detector.spec
        kernels = inputs.kernels
        frame = inputs.frame.descriptor
        heatmaps, offsets, distances = detector.output_buffers
        _, map_count, height, width = heatmaps.array.shape
        centroid_map = np.uint64(heatmaps.address + heatmaps.array[0, :-1].nbytes)
        inputs.enqueue_letterbox()
        detector.context.enqueue(kernels.stream)
        self._status.upload(kernels.stream)  # the host's copy stays zero
        kernels.launch(
            "list_centroids", heatmaps.array.size, frame, heatmaps, offsets, distances, map_count - 1, height, width,
            self._peak_cells, self._status,
        )  # fmt: skip
        kernels.launch(
            "rank_boxes", height * width, centroid_map, distances, height, width, self._peak_cells, self._status,
            float(spec.stride), float(spec.cell_origin), BOX_DISTANCE_SCALE, MAX_LOG_BOX_DISTANCE, self._ranked_boxes,
        )  # fmt: skip
        kernels.launch(
            "select_boxes", 1, frame, self._ranked_boxes, self._status, float(spec.nms_iou), self._detections
        )
        self._detections.download(kernels.stream)

    def _enqueue_pose_estimation(self, batch_size: int) -> None:
        pose_network = self._pose_network
        assert self._detector.cuda_inputs is not None and pose_network.cuda_inputs is not None
        assert isinstance(pose_network.postprocessor, KeypointPostprocessor)
        spec = pose_network.spec
        frame = self._detector.cuda_inputs.frame.descriptor
        stream = self._detector.cuda_inputs.kernels.stream
        inputs = pose_network.cuda_inputs
        with inputs.kernels.redirect(stream):
            inputs.kernels.launch(
                "box_windows", batch_size, frame, self._detections, batch_size, *spec.input_size,
                np.float64(spec.box_padding), inputs.windows[0],
            )  # fmt: skip
            inputs.enqueue_crops(frame.address, batch_size)
            pose_network.context.enqueue(stream)
            pose_network.postprocessor.enqueue_in_frame_pixels(inputs.windows[0])

    def close(self) -> None:
        with self._device.activate_context():
            self._detector.release_downloads()
            del self._status, self._peak_cells, self._ranked_boxes, self._detections, self._header, self._boxes
