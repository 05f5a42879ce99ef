"""Stable ids and smoothed keypoints across frames."""

LOW_SCORE_RATIO = 0.5  # of the threshold: the lowest score that keeps a track alive
