// Prints the poses that the DeepStream example derives from four float32 tensors, concatenated in a file.
// Usage: nvinfer_mapping FILE N K INPUT_HEIGHT INPUT_WIDTH MAINTAIN_ASPECT_RATIO SYMMETRIC_PADDING HEIGHT WIDTH
#include <cstdio>

#include "edgepose/files.hpp"
#include "frame_mapping.hpp"

int main(int, char** argv) {
  const auto parse_argument = [argv](int index) { return std::stoi(argv[index]); };
  const auto bytes = edgepose::read_file(argv[1]);
  const edgepose::OutputShape shape{std::stoul(argv[2]), std::stoul(argv[3])};
  edgepose::OutputTensors tensors;
  tensors.keypoints = reinterpret_cast<const float*>(bytes.data());
  tensors.keypoint_scores = tensors.keypoints + shape.max_people * shape.keypoint_count * 2;
  tensors.scores = tensors.keypoint_scores + shape.max_people * shape.keypoint_count;
  tensors.boxes = tensors.scores + shape.max_people;
  auto people = edgepose::read_people(tensors, shape);
  const edgepose::FrameSize input_size{parse_argument(4), parse_argument(5)};
  const edgepose::NvinferScaling scaling{input_size, parse_argument(6) != 0, parse_argument(7) != 0};
  edgepose::map_to_frame(people, scaling, {parse_argument(8), parse_argument(9)});
  std::puts(edgepose::format_json(people, 1.5).c_str());
}
