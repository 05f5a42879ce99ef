// Inverts nvinfer's scaling and padding. This header needs no DeepStream.
#pragma once

#include <algorithm>
#include <vector>

#include "edgepose/frame.hpp"
#include "edgepose/poses.hpp"

namespace edgepose {

// The engine's input size, and the keys of the same names in nvinfer's configuration.
struct NvinferScaling {
  FrameSize input_size;
  bool maintain_aspect_ratio;
  bool symmetric_padding;
};

// Maps `people` from the engine's input pixels to those of the frame that nvinfer received, which has `frame_size`.
inline void map_to_frame(std::vector<Person>& people, const NvinferScaling& scaling, FrameSize frame_size) {
  // nvinfer drops an odd last row or column, and rounds the scaled size down.
  const FrameSize source{frame_size.height / 2 * 2, frame_size.width / 2 * 2};
  const FrameSize input = scaling.input_size;
  FrameSize scaled = input;
  if (scaling.maintain_aspect_ratio) {
    scaled.height = std::min(input.height, input.width * source.height / source.width);
    scaled.width = std::min(input.width, input.height * source.width / source.height);
  }
  const int left = scaling.symmetric_padding ? (input.width - scaled.width) / 2 : 0;
  const int top = scaling.symmetric_padding ? (input.height - scaled.height) / 2 : 0;

  // Scaling aligns the images' edges, which are at -0.5.
  const auto map_x = [&](float x) { return static_cast<float>((x + 0.5 - left) * source.width / scaled.width - 0.5); };
  const auto map_y = [&](float y) { return static_cast<float>((y + 0.5 - top) * source.height / scaled.height - 0.5); };
  const auto clip_to_size = [](float value, int size) { return std::clamp(value, 0.0f, static_cast<float>(size - 1)); };
  for (Person& person : people) {
    Box& box = person.box;
    box = {clip_to_size(map_x(box.x1), frame_size.width), clip_to_size(map_y(box.y1), frame_size.height),
           clip_to_size(map_x(box.x2), frame_size.width), clip_to_size(map_y(box.y2), frame_size.height)};
    for (Keypoint& keypoint : person.keypoints) keypoint = {map_x(keypoint.x), map_y(keypoint.y), keypoint.score};
  }
}

}  // namespace edgepose
