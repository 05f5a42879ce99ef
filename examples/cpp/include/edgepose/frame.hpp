// The input of an end-to-end model.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>

namespace edgepose {

struct FrameSize {
  int height;
  int width;
};

// 8-bit BGR pixels that the caller owns. For a CV_8UC3 cv::Mat: {mat.data, {mat.rows, mat.cols}, mat.step}.
struct FrameView {
  const std::uint8_t* data;
  FrameSize size;
  std::size_t row_stride;  // in bytes
};

// Formats `size` as HxW, as `edgepose convert --frame` takes it.
inline std::string format_size(FrameSize size) {
  return std::to_string(size.height) + "x" + std::to_string(size.width);
}

// Copies `frame` to `input`, a contiguous (height, width, 3) tensor of `input_size`.
inline void copy_frame(const FrameView& frame, FrameSize input_size, std::uint8_t* input) {
  if (frame.size.height != input_size.height || frame.size.width != input_size.width) {
    throw std::invalid_argument("the frame is " + format_size(frame.size) + " (HxW), but the model takes " +
                                format_size(input_size) + "; resize the frame, or convert the model with --frame " +
                                format_size(frame.size));
  }
  const std::size_t row_bytes = 3 * static_cast<std::size_t>(input_size.width);
  if (frame.data == nullptr) throw std::invalid_argument("frame.data is null; it must point to 8-bit BGR pixels");
  if (frame.row_stride < row_bytes) {
    throw std::invalid_argument("frame.row_stride is " + std::to_string(frame.row_stride) +
                                ", but a row of 8-bit BGR needs at least " + std::to_string(row_bytes) + " bytes");
  }
  for (std::size_t row = 0; row < static_cast<std::size_t>(input_size.height); ++row) {
    std::memcpy(input + row * row_bytes, frame.data + row * frame.row_stride, row_bytes);
  }
}

}  // namespace edgepose
