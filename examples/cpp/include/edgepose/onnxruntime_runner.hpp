// Runs an end-to-end ONNX file on the CPU.
#pragma once

#include <onnxruntime_cxx_api.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#include "edgepose/files.hpp"
#include "edgepose/tensor_info.hpp"

namespace edgepose {

// The constructor allocates the tensors, and every call reuses them, so use one runner per thread.
class OnnxRuntimeRunner {
 public:
  // Loads the file at `model_path`. With a `thread_count` of 0, ONNX Runtime uses every physical core.
  explicit OnnxRuntimeRunner(const std::string& model_path, int thread_count = 0)
      : session_(open_session(environment_, model_path, thread_count)), binding_(session_) {
    Ort::AllocatorWithDefaultOptions allocator;
    std::vector<TensorInfo> inputs;
    std::vector<TensorInfo> outputs;
    for (std::size_t index = 0; index < session_.GetInputCount(); ++index) {
      const auto name = session_.GetInputNameAllocated(index, allocator);
      inputs.push_back(describe_tensor(name.get(), session_.GetInputTypeInfo(index)));
    }
    for (std::size_t index = 0; index < session_.GetOutputCount(); ++index) {
      const auto name = session_.GetOutputNameAllocated(index, allocator);
      outputs.push_back(describe_tensor(name.get(), session_.GetOutputTypeInfo(index)));
    }
    output_shape_ = read_output_shape(outputs, model_path);
    frame_size_ = read_frame_size(inputs, model_path);

    input_ = Ort::Value::CreateTensor<std::uint8_t>(allocator, inputs[0].shape.data(), inputs[0].shape.size());
    binding_.BindInput(inputs[0].name.c_str(), input_);
    for (const TensorInfo& info : outputs) {
      outputs_.push_back(Ort::Value::CreateTensor<float>(allocator, info.shape.data(), info.shape.size()));
      binding_.BindOutput(info.name.c_str(), outputs_.back());
      output_tensors_.set_tensor(info.name, outputs_.back().GetTensorData<float>());
    }
  }

  FrameSize get_frame_size() const { return frame_size_; }

  // Returns the people in `frame`. Throws std::invalid_argument unless its size is get_frame_size().
  std::vector<Person> estimate_poses(const FrameView& frame) {
    copy_frame(frame, frame_size_, input_.GetTensorMutableData<std::uint8_t>());
    session_.Run(Ort::RunOptions{nullptr}, binding_);
    return read_people(output_tensors_, output_shape_);
  }

 private:
  static Ort::Session open_session(const Ort::Env& environment, const std::string& model_path, int thread_count) {
    const std::vector<std::uint8_t> model = read_file(model_path);
    Ort::SessionOptions options;
    options.SetIntraOpNumThreads(thread_count);
    // The default INT8 kernels overflow on x86-64 CPUs without VNNI.
    options.AddConfigEntry("session.x64quantprecision", "1");
    // Between frames, spinning threads would occupy the cores that the rest of the application needs.
    options.AddConfigEntry("session.force_spinning_stop", "1");
    try {
      return Ort::Session(environment, model.data(), model.size(), options);
    } catch (const Ort::Exception& error) {
      throw std::runtime_error(model_path + " is truncated or not a valid ONNX file (" + error.what() + ")");
    }
  }

  static TensorInfo describe_tensor(const char* name, const Ort::TypeInfo& type_info) {
    if (type_info.GetONNXType() != ONNX_TYPE_TENSOR) return {name, ElementType::other, {}};
    const auto tensor = type_info.GetTensorTypeAndShapeInfo();
    TensorInfo info{name, ElementType::other, tensor.GetShape()};
    if (tensor.GetElementType() == ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8) info.type = ElementType::uint8;
    if (tensor.GetElementType() == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT) info.type = ElementType::float32;
    return info;
  }

  Ort::Env environment_{ORT_LOGGING_LEVEL_FATAL, "edgepose"};  // errors are reported as exceptions
  Ort::Session session_;
  Ort::Value input_{nullptr};
  std::vector<Ort::Value> outputs_;
  Ort::IoBinding binding_;
  FrameSize frame_size_{};
  OutputShape output_shape_{};
  OutputTensors output_tensors_;
};

}  // namespace edgepose
