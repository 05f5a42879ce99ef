"""Part affinity fields (Cao et al., 2017): OpenPose, tf-pose-estimation and trt_pose."""
