// Samples all person crops in one launch, like `Crops.fill` on the host.
#pragma once

#include "frame.cuh"

// A row of `Crops.compute_windows`. It samples a columns x rows image, whose pixels are means of frame pixel blocks.
// The first block is at (left, top). The input is that window, rotated anticlockwise by `turn` quarter turns.
struct Window {
  float origin_x, origin_y, step_x, step_y, left, top, columns, rows, block_width, block_height, turn, guide;
};

// OpenCV's bicubic weight is Keys's, with a = -0.75.
EDGEPOSE_STEP float tap_weight(float offset, int cubic) {
  const float distance = fabsf(offset);
  if (!cubic) return 1 - distance;
  return distance <= 1 ? (1.25f * distance - 2.25f) * distance * distance + 1
                       : ((-0.75f * distance + 3.75f) * distance - 6) * distance + 3;
}

// Adds `weight` times the mean of the block at (x, y) to `sums`.
EDGEPOSE_STEP void add_block(const Frame& frame, const Window& window, int x, int y, float weight, float* sums) {
  const int width = static_cast<int>(window.block_width), height = static_cast<int>(window.block_height);
  const int left = static_cast<int>(window.left) + x * width, top = static_cast<int>(window.top) + y * height;
  int totals[3] = {0, 0, 0};
  for (int row = top; row < top + height; ++row)
    for (int column = left; column < left + width; ++column) {
      const Pixel pixel = read_pixel(frame, column, row);
      for (int channel = 0; channel < 3; ++channel) totals[channel] += pixel.channels[channel];
    }
  const float scale = weight / static_cast<float>(width * height);
  for (int channel = 0; channel < 3; ++channel) sums[channel] += scale * static_cast<float>(totals[channel]);
}

// A fourth channel, if the input has one, is the guide.
EDGEPOSE_KERNEL crops(const Frame* descriptor, unsigned char* input, const Window* windows, int people, int height,
                      int width, int channels, int cubic, int pad_value) {
  const Frame frame = *descriptor;
  EDGEPOSE_FOR_EACH(pixel, people * height * width) {
    const Window window = windows[pixel / (height * width)];
    const int u = pixel % width, v = pixel / width % height;
    const int flipped_u = width - 1 - u, flipped_v = height - 1 - v, turn = static_cast<int>(window.turn);
    const int window_x = turn == 0 ? u : turn == 1 ? flipped_v : turn == 2 ? flipped_u : v;
    const int window_y = turn == 0 ? v : turn == 1 ? u : turn == 2 ? flipped_v : flipped_u;
    const float x = window.origin_x + window.step_x * window_x;
    const float y = window.origin_y + window.step_y * window_y;
    const int left = static_cast<int>(floorf(x)), top = static_cast<int>(floorf(y));
    float sums[3] = {0, 0, 0};
    for (int row = top - cubic; row <= top + 1 + cubic; ++row)
      for (int column = left - cubic; column <= left + 1 + cubic; ++column) {
        const float weight = tap_weight(x - column, cubic) * tap_weight(y - row, cubic);
        if (column >= 0 && row >= 0 && column < window.columns && row < window.rows)
          add_block(frame, window, column, row, weight, sums);
        else
          for (int channel = 0; channel < 3; ++channel) sums[channel] += weight * pad_value;
      }
    unsigned char* out = input + static_cast<long long>(channels) * pixel;
    for (int channel = 0; channel < 3; ++channel)
      out[channel] = static_cast<unsigned char>(clamped(static_cast<int>(sums[channel] + 0.5f), 0, 255));
    if (channels == 4) out[3] = static_cast<unsigned char>(window.guide);
  }
}
