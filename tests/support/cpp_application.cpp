// Calls the C++ guide's snippet on each raw BGR frame of a file.
// Usage: application MODEL FRAMES ROW_STRIDE
#include "edgepose/program.hpp"
#include "guide_snippet.hpp"

int main(int, char** argv) {
  try {
    edgepose::OnnxRuntimeRunner runner(argv[1], 1);
    const auto pixels = edgepose::read_file(argv[2]);
    const std::size_t row_stride = std::stoul(argv[3]);
    const edgepose::FrameSize size = runner.get_frame_size();
    for (std::size_t offset = 0; offset < pixels.size(); offset += row_stride * static_cast<std::size_t>(size.height)) {
      std::puts("frame");
      print_noses(runner, {&pixels[offset], size, row_stride});
    }
  } catch (const std::exception& error) {
    return edgepose::report_error(error);
  }
}
