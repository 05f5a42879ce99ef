"""Re-identification: recognise a new track as a lost person, from several frames of its appearance."""

from __future__ import annotations

import math
from typing import Collection, Sequence

import numpy as np

from edgepose.core.arrays import Array
from edgepose.tracking.appearance import compare_galleries, compare_with_gallery, measure_mismatch
from edgepose.tracking.assignment import solve_assignment
from edgepose.tracking.track import NO_ID, Track

CROWD_SIZE = 4  # with this many live ids, lookalikes are to be expected
_COMPARISON_INTERVAL = 0.25  # seconds
_MAX_DECISION_SECONDS = 2.5  # a new track that resembles a lost one waits this long for its id, to come fully into view
_MAX_MERGE_SECONDS = 5.0  # an older track keeps its id, unless it matches a locked one
_MIN_AMBIGUOUS_EVIDENCE = -1.0
_MIN_EVIDENCE = 1.0
_MIN_COVERAGE = 0.7  # of the lost person's body parts
_MAX_MISMATCH = 4.0  # standard deviations
_MIN_ORIGIN_SCORE = -8.0  # less means that nobody could have moved so far in the time


def reidentify_tracks(
    candidates: Sequence[Track], tracks: Sequence[Track], locked_ids: Collection[int], part_weights: Array, now: float
) -> list[tuple[Track, Track]]:
    """Return pairs of a track in `candidates`, detected at `now` seconds, and the same person's lost one in `tracks`.

    It also sets each candidate's `is_ambiguous` and `next_comparison_time`, and prunes its `origin_scores`.
    """
    confirmed_tracks = [track for track in tracks if track.id != NO_ID]
    is_crowded = len(confirmed_tracks) >= CROWD_SIZE
    scores = np.zeros((len(candidates), len(confirmed_tracks)))
    for row, track in enumerate(candidates):
        age = now - track.first_seen_time
        track.next_comparison_time = now + _COMPARISON_INTERVAL
        track.is_ambiguous = False
        # Two tracks that were detected at the same time are two people.
        earlier_tracks = {
            column: other
            for column, other in enumerate(confirmed_tracks)
            if other.id in track.origin_scores and other.last_seen_time < track.first_seen_time
        }
        track.origin_scores = {other.id: track.origin_scores[other.id] for other in earlier_tracks.values()}
        # A person's first views, at the edge of the frame, are the worst.
        views = track.get_latest_views() if age <= _MAX_MERGE_SECONDS else track.gallery
        for column, earlier in earlier_tracks.items():
            is_locked = earlier.id in locked_ids
            origin_score = track.origin_scores[earlier.id]
            is_possible = is_locked or (age <= _MAX_MERGE_SECONDS and origin_score >= _MIN_ORIGIN_SCORE)
            if not is_possible or track.id in locked_ids:
                continue
            evidence = compare_galleries(views, earlier.gallery, part_weights)
            if is_locked or not is_crowded:
                track.is_ambiguous |= evidence > _MIN_AMBIGUOUS_EVIDENCE and age < _MAX_DECISION_SECONDS
            # Someone who reappears where they were hidden may still be half hidden.
            is_expected = origin_score > 0 and not is_locked
            if evidence < _MIN_EVIDENCE and not is_expected:
                continue
            min_coverage = 0.0 if is_expected else _MIN_COVERAGE
            if measure_mismatch(views, earlier.gallery, part_weights, min_coverage) > _MAX_MISMATCH:
                continue
            if is_crowded:
                evidence -= _score_lookalikes(track, confirmed_tracks, part_weights)
            scores[row, column] = evidence + (origin_score if is_expected or (is_crowded and not is_locked) else 0)
    columns = solve_assignment(scores).tolist()
    return [(track, confirmed_tracks[column]) for track, column in zip(candidates, columns) if column >= 0]


def _score_lookalikes(track: Track, tracks: Sequence[Track], part_weights: Array) -> float:
    """Return the appearance score that `track` gets by chance in this scene, from the `tracks` of known strangers.

    Haze, coloured light and uniforms make everyone alike. This is the cohort normalisation of speaker verification.
    """
    ratios = [
        math.exp(compare_with_gallery(track.gallery[0], other.gallery, part_weights))
        for other in tracks
        if other is not track and other.last_seen_time >= track.first_seen_time
    ]
    return math.log(max(sum(ratios) / max(len(ratios), 1), 1.0))
