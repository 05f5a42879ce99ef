"""Comparing an end-to-end file with its source.

The file outputs nobody below its threshold or beyond its row count. Rounding can move a person across either limit, so
the file must report only the people who are clearly inside both, and may report any other that the source finds.
"""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace
from typing import Callable, Sequence

import numpy as np

from edgepose.backends.runner import Runner
from edgepose.calibration.images import Sample
from edgepose.conversion.verification.oks_error import SCORE_TOLERANCE, match_poses
from edgepose.conversion.verification.reference import DECODE_THRESHOLD_RATIO, Reference
from edgepose.core.arrays import Array, Size
from edgepose.core.networks import Networks
from edgepose.core.poses import Poses
from edgepose.graph.end_to_end import EndToEndOptions
from edgepose.graph.end_to_end.top_down import get_crop_count
from edgepose.pipeline.base import PosePipeline
from edgepose.pipeline.end_to_end import estimate_letterboxed
from edgepose.pipeline.top_down import TopDownPipeline, build_pipeline

_THRESHOLD_MARGIN = 1 + SCORE_TOLERANCE
_SMALL_FRAME_DIMENSION = 96
_SMALL_FRAME_TOLERANCE = 3.0


def get_min_tolerance(frame_size: Size) -> float:
    """Return the lowest default tolerance, in percent of OKS, for frames of `frame_size` (height, width).

    The source rounds resampled pixels to uint8 and the file does not. That moves the keypoints of a person who is
    only a few dozen pixels tall, in any precision.
    """
    return _SMALL_FRAME_TOLERANCE if min(frame_size) < _SMALL_FRAME_DIMENSION else 0.0


class EndToEndReference(Reference):
    """The poses of a source on `samples`, each letterboxed to the frame size in `options`.

    `open_source` is called twice. The source may be a model's networks, or an end-to-end file itself.
    """

    def __init__(
        self,
        open_source: Callable[[], Networks[Runner]],
        samples: Sequence[Sample],
        options: EndToEndOptions,
        keep_outputs: bool = False,
    ) -> None:
        self._options = options
        super().__init__(open_source(), samples, keep_outputs)
        self._required_poses = self._find_required_poses(open_source())
        # Below the model's default threshold, detections are too unstable to compare.
        self.threshold = max(self.threshold, self._file_threshold)

    @property
    def _file_threshold(self) -> float:
        return self.threshold if self._options.threshold is None else self._options.threshold

    def _estimate_poses(self, pipeline: PosePipeline, sample: Sample) -> Poses:
        return self._estimate_above(DECODE_THRESHOLD_RATIO * self._file_threshold, pipeline, sample)

    def _estimate_above(self, threshold: float, pipeline: PosePipeline, sample: Sample) -> Poses:
        return estimate_letterboxed(
            lambda frame: pipeline(frame, None, threshold), sample.image, self._options.frame_size
        )

    def _find_required_poses(self, source: Networks[Runner]) -> dict[Sample, Poses]:
        """Return each sample's people whose scores exceed the detector's threshold and the file's by the margin."""
        detector_spec = source.first.spec
        source.first.spec = replace(detector_spec, threshold=min(1.0, _THRESHOLD_MARGIN * detector_spec.threshold))
        threshold = _THRESHOLD_MARGIN * self._file_threshold
        with closing(build_pipeline(source)) as pipeline:
            if isinstance(pipeline, TopDownPipeline):
                pipeline.max_box_count = get_crop_count(self._options.max_people)
            return {sample: self._estimate_above(threshold, pipeline, sample) for sample in self.samples}

    def _select_compared_poses(self, sample: Sample, source: Poses, result: Poses) -> tuple[Poses, Poses]:
        max_people = self._options.max_people
        required = self._required_poses[sample][:max_people]
        optional = source[~_find_matches(source, required)[0]]
        candidates = Poses.concatenate([required, optional])
        is_compared, is_matched_result = _find_matches(candidates, result)
        missing_indices = np.flatnonzero(~is_compared[: len(required)])
        if len(candidates) > max_people:  # another person may have taken a required person's row
            missing_indices = missing_indices[: max(0, len(required) - len(result))]
        is_compared[missing_indices] = True
        # A source that is an end-to-end file has no poses below the threshold to match.
        is_marginal = ~is_matched_result & (result.scores < _THRESHOLD_MARGIN * self.threshold)
        return candidates[is_compared], result[~is_marginal]


def _find_matches(first: Poses, second: Poses) -> tuple[Array, Array]:
    """Return boolean masks of the poses in `first`, and in `second`, that match a pose in the other."""
    pairs = np.array(match_poses(first, second), int).reshape(-1, 2)
    return np.isin(np.arange(len(first)), pairs[:, 0]), np.isin(np.arange(len(second)), pairs[:, 1])
