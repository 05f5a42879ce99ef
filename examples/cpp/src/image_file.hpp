// Image decoding for the example programs. An application passes its own frames, and does not need this.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "edgepose/frame.hpp"

struct Image {
  edgepose::FrameSize size{};
  std::vector<std::uint8_t> pixels;  // (height, width, 3) BGR

  edgepose::FrameView get_view() const { return {pixels.data(), size, 3 * static_cast<std::size_t>(size.width)}; }
};

// Decodes the 8-bit JPEG or PNG file at `path` to the same upright pixels as Python's `edgepose.read_image`.
// Throws std::runtime_error if the file is unreadable, damaged or in another format.
Image read_image(const std::string& path);
