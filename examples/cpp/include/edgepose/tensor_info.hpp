// Checks that a model has the tensors of an end-to-end file, and reads their sizes.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <numeric>
#include <stdexcept>
#include <string>
#include <vector>

#include "edgepose/frame.hpp"
#include "edgepose/poses.hpp"

namespace edgepose {

enum class ElementType { uint8, float32, other };

struct TensorInfo {
  std::string name;
  ElementType type;
  std::vector<std::int64_t> shape;  // including the batch dimension

  std::size_t count_elements() const {
    return static_cast<std::size_t>(std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies<>()));
  }
};

namespace detail {

inline constexpr std::int64_t kAnySize = 0;

inline const TensorInfo* find_tensor(const std::vector<TensorInfo>& tensors, const std::string& name) {
  const auto match = std::find_if(tensors.begin(), tensors.end(), [&](const auto& info) { return info.name == name; });
  return match == tensors.end() ? nullptr : &*match;
}

// Returns whether `tensor` exists and has `type` and the static `shape`, in which kAnySize matches any positive size.
inline bool has_layout(const TensorInfo* tensor, ElementType type, const std::vector<std::int64_t>& shape) {
  const auto matches = [](std::int64_t size, std::int64_t expected) {
    return size > 0 && (size == expected || expected == kAnySize);
  };
  return tensor && tensor->type == type &&
         std::equal(tensor->shape.begin(), tensor->shape.end(), shape.begin(), shape.end(), matches);
}

inline std::runtime_error make_layout_error(const std::string& model_name, const std::string& reason) {
  return std::runtime_error(model_name + " is not an end-to-end model (" + reason +
                            "); create one with `edgepose convert --end-to-end`");
}

}  // namespace detail

// Returns N and K. Throws unless `outputs` are those of an end-to-end model. `model_name` names the model in errors.
inline OutputShape read_output_shape(const std::vector<TensorInfo>& outputs, const std::string& model_name) {
  using detail::kAnySize;
  const auto require_output = [&](const std::string& name, const std::vector<std::int64_t>& shape, const char* layout) {
    const TensorInfo* tensor = detail::find_tensor(outputs, name);
    if (!detail::has_layout(tensor, ElementType::float32, shape)) {
      throw detail::make_layout_error(model_name, "it has no float32 output `" + name + "` of shape " + layout);
    }
    return tensor->shape;
  };
  const auto keypoints_shape = require_output("keypoints", {1, kAnySize, kAnySize, 2}, "(1, N, K, 2)");
  const std::int64_t max_people = keypoints_shape[1];
  const std::int64_t keypoint_count = keypoints_shape[2];
  require_output("keypoint_scores", {1, max_people, keypoint_count}, "(1, N, K)");
  require_output("scores", {1, max_people}, "(1, N)");
  require_output("boxes", {1, max_people, 4}, "(1, N, 4)");
  const bool has_classes = detail::find_tensor(outputs, "classes") != nullptr;
  if (has_classes) require_output("classes", {1, max_people}, "(1, N)");
  if (outputs.size() != (has_classes ? 5 : 4)) throw detail::make_layout_error(model_name, "it has other outputs too");
  return {static_cast<std::size_t>(max_people), static_cast<std::size_t>(keypoint_count)};
}

// Returns the model's frame size. Throws unless `inputs` is one uint8 frame. `model_name` names the model in errors.
inline FrameSize read_frame_size(const std::vector<TensorInfo>& inputs, const std::string& model_name) {
  using detail::kAnySize;
  const TensorInfo* frame = detail::find_tensor(inputs, "frame");
  if (detail::has_layout(frame, ElementType::float32, {1, 3, kAnySize, kAnySize})) {
    throw std::runtime_error(model_name + " takes float32 frames, not uint8; convert it without --float-input");
  }
  if (inputs.size() != 1 || !detail::has_layout(frame, ElementType::uint8, {1, kAnySize, kAnySize, 3})) {
    throw detail::make_layout_error(model_name, "its input is not a uint8 `frame` of shape (1, H, W, 3)");
  }
  return {static_cast<int>(frame->shape[1]), static_cast<int>(frame->shape[2])};
}

}  // namespace edgepose
