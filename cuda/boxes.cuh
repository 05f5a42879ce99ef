// Decodes the detector's maps to boxes and crop windows, like `PersonDetectorFamily.decode` and `Crops` on the host.
#pragma once

#include "crops.cuh"
#include "peaks.cuh"

constexpr int MAX_PEOPLE = 100;

struct Box {
  float left, top, right, bottom, score;
};

// The result, by descending score and in frame pixels.
struct Detections {
  int count, non_finite;
  Box boxes[MAX_PEOPLE];
};

// Lists the cells of the centroid map's 3x3 maxima that reach the frame's threshold, in no order, and checks every
// output for NaN and infinity. `peak_cells` has capacity for every cell.
EDGEPOSE_KERNEL list_centroids(const Frame* frame, const float* heatmaps, const float* offsets, const float* distances,
                               int keypoint_count, int height, int width, int* peak_cells, Status* status) {
  const int cell_count = height * width;
  EDGEPOSE_FOR_EACH(index, (keypoint_count + 1) * cell_count) {
    const float score = checked(heatmaps[index], status);
    const int cell = index - keypoint_count * cell_count;
    if (cell < 0) {
      checked(offsets[2 * index], status);
      checked(offsets[2 * index + 1], status);
      continue;
    }
    for (int side = 0; side < 4; ++side) checked(distances[side * cell_count + cell], status);
    if (score >= frame->threshold && is_peak(heatmaps + index - cell, height, width, cell / width, cell % width))
      peak_cells[atomicAdd(&status->count, 1)] = cell;
  }
}

// Writes the top MAX_PEOPLE peaks' boxes in input pixels, by descending score. Ties rank in raster order.
EDGEPOSE_KERNEL rank_boxes(const float* centroid_map, const float* distances, int height, int width,
                           const int* peak_cells, const Status* status, float stride, float cell_origin,
                           float distance_scale, float max_log_distance, Box* ranked) {
  EDGEPOSE_FOR_EACH(peak, status->count) {
    const int cell = peak_cells[peak];
    const float score = centroid_map[cell];
    int rank = 0;
    for (int other = 0; other < status->count && rank < MAX_PEOPLE; ++other) {
      const float other_score = centroid_map[peak_cells[other]];
      rank += other_score > score || (other_score == score && peak_cells[other] < cell);
    }
    if (rank == MAX_PEOPLE) continue;
    float sides[4];
    for (int side = 0; side < 4; ++side)
      sides[side] = distance_scale * expf(fminf(distances[side * height * width + cell], max_log_distance));
    const float x = cell % width * stride + cell_origin, y = cell / width * stride + cell_origin;
    ranked[rank] = {x - sides[0], y - sides[1], x + sides[2], y + sides[3], fminf(score, 1)};
  }
}

EDGEPOSE_STEP float box_area(const Box& box) { return (box.right - box.left) * (box.bottom - box.top); }

EDGEPOSE_STEP bool overlaps(const Box& first, const Box& second, float max_iou) {
  const float width = fminf(first.right, second.right) - fmaxf(first.left, second.left);
  const float height = fminf(first.bottom, second.bottom) - fmaxf(first.top, second.top);
  const float intersection = fmaxf(width, 0) * fmaxf(height, 0);
  return intersection > max_iou * (box_area(first) + box_area(second) - intersection);
}

EDGEPOSE_STEP float to_frame(float position, int padding, int scaled_length, int frame_length) {
  const float in_frame = (position - padding + 0.5f) * frame_length / scaled_length - 0.5f;
  return fminf(fmaxf(in_frame, 0), frame_length - 1);
}

// Greedy NMS is sequential, and there are few boxes, so one thread does it. It drops boxes that lie outside the frame.
EDGEPOSE_KERNEL select_boxes(const Frame* frame, Box* ranked, const Status* status, float max_iou,
                             Detections* detections) {
  EDGEPOSE_FOR_EACH(thread, 1) {
    int survivor_count = 0, count = 0;
    for (int rank = 0; rank < status->count && rank < MAX_PEOPLE; ++rank) {
      const Box box = ranked[rank];
      bool is_duplicate = false;
      for (int better = 0; better < survivor_count && !is_duplicate; ++better)
        is_duplicate = overlaps(ranked[better], box, max_iou);
      if (is_duplicate) continue;
      ranked[survivor_count++] = box;
      const Box clipped{to_frame(box.left, frame->left, frame->scaled_width, frame->width),
                        to_frame(box.top, frame->top, frame->scaled_height, frame->height),
                        to_frame(box.right, frame->left, frame->scaled_width, frame->width),
                        to_frame(box.bottom, frame->top, frame->scaled_height, frame->height), box.score};
      if (clipped.right > clipped.left && clipped.bottom > clipped.top) detections->boxes[count++] = clipped;
    }
    detections->count = count;
    detections->non_finite = status->non_finite;
  }
}

// Writes the bilinear window of each of the first `batch_size` boxes. A row past the last box samples only padding.
// Doubles round as `Crops.compute_windows` does, so the host and the device compute the same crop.
EDGEPOSE_KERNEL box_windows(const Frame* frame, const Detections* detections, int batch_size, int height, int width,
                            double box_padding, Window* windows) {
  EDGEPOSE_FOR_EACH(row, batch_size) {
    Window window{};
    if (row < detections->count) {
      const Box box = detections->boxes[row];
      const double left = box.left, top = box.top, right = box.right, bottom = box.bottom;
      const double step = fmax(bottom - top, (right - left) * height / width) * box_padding / height;
      window.origin_x = static_cast<float>((left + right - step * width) / 2);
      window.origin_y = static_cast<float>((top + bottom - step * height) / 2);
      window.step_x = window.step_y = static_cast<float>(step);
      window.columns = static_cast<float>(frame->width);
      window.rows = static_cast<float>(frame->height);
      window.block_width = window.block_height = 1;
    }
    windows[row] = window;
  }
}
