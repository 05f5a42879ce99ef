"""Label readers, which training, calibration and evaluation share."""
