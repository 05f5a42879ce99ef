// Prints the poses in an image as JSON. CMakeLists.txt compiles this file once per runner.
#include <stdexcept>
#include <string>

#include "edgepose/program.hpp"
#include "image_file.hpp"

#ifdef EDGEPOSE_USE_TENSORRT
#include "edgepose/tensorrt_runner.hpp"
using Runner = edgepose::TensorRtRunner;
#else
#include "edgepose/onnxruntime_runner.hpp"
using Runner = edgepose::OnnxRuntimeRunner;
#endif

int main(int argc, char** argv) {
  try {
    if (argc != 3) throw std::invalid_argument(std::string("usage: ") + argv[0] + " MODEL IMAGE");
    const Image image = read_image(argv[2]);
    Runner runner(argv[1]);
    edgepose::write_line(stdout, edgepose::format_json(runner.estimate_poses(image.get_view())));
    return 0;
  } catch (const std::exception& error) {
    return edgepose::report_error(error);
  }
}
