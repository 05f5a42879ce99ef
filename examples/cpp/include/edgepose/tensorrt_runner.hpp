// Runs an end-to-end engine on the GPU. It needs TensorRT 8.5 or later, and CUDA 11.4 or later.
#pragma once

#include <NvInferRuntime.h>

#include <cstdint>
#include <cstdio>
#include <cstring>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "edgepose/cuda_handles.hpp"
#include "edgepose/files.hpp"
#include "edgepose/tensor_info.hpp"

namespace edgepose {
namespace detail {

// Prints TensorRT's warnings, and stores its errors for the text of an exception.
class TensorRtLogger final : public nvinfer1::ILogger {
 public:
  // TensorRT keeps one logger for the whole process, and may call it from any thread.
  static TensorRtLogger& get_instance() {
    static TensorRtLogger logger;
    return logger;
  }

  void log(Severity severity, const char* message) noexcept override {
    if (severity == Severity::kWARNING) std::fprintf(stderr, "TensorRT: %s\n", message);
    const std::lock_guard<std::mutex> lock(mutex_);
    if (severity <= Severity::kERROR && first_error_.empty()) first_error_ = message;
  }

  // Returns and clears the first stored error. Later errors are usually its consequences.
  std::string take_error() {
    const std::lock_guard<std::mutex> lock(mutex_);
    return std::exchange(first_error_, {});
  }

 private:
  std::mutex mutex_;
  std::string first_error_;
};

}  // namespace detail

// The constructor allocates the tensors and captures a CUDA graph of the upload, the engine and the downloads.
// Every call reuses them, so use one runner per thread.
class TensorRtRunner {
 public:
  // Loads the plan at `engine_path` on the current CUDA device. The JSON file beside the plan is not needed.
  explicit TensorRtRunner(const std::string& engine_path) {
    load_engine(engine_path);
    std::vector<TensorInfo> inputs;
    std::vector<TensorInfo> outputs;
    for (std::int32_t index = 0; index < engine_->getNbIOTensors(); ++index) {
      const char* name = engine_->getIOTensorName(index);
      const bool is_input = engine_->getTensorIOMode(name) == nvinfer1::TensorIOMode::kINPUT;
      (is_input ? inputs : outputs).push_back(describe_tensor(name));
    }
    output_shape_ = read_output_shape(outputs, engine_path);
    frame_size_ = read_frame_size(inputs, engine_path);

    context_.reset(engine_->createExecutionContext());
    check_success(context_ != nullptr, "createExecutionContext");
    input_ = bind_buffer(inputs[0], sizeof(std::uint8_t));
    for (const TensorInfo& info : outputs) {
      outputs_.push_back(bind_buffer(info, sizeof(float)));
      output_tensors_.set_tensor(info.name, static_cast<const float*>(outputs_.back().host.get()));
    }

    // TensorRT's first launch does deferred initialisation, which cannot be captured.
    enqueue_inference();
    wait_for_stream();
    graph_ = cuda::capture_graph(stream_.get(), [this] { enqueue_inference(); });
  }

  FrameSize get_frame_size() const { return frame_size_; }

  // Returns the people in `frame`. Throws std::invalid_argument unless its size is get_frame_size().
  std::vector<Person> estimate_poses(const FrameView& frame) {
    copy_frame(frame, frame_size_, static_cast<std::uint8_t*>(input_.host.get()));
    if (graph_) {
      cuda::check_status(cudaGraphLaunch(graph_.get(), stream_.get()), "cudaGraphLaunch");
    } else {
      enqueue_inference();
    }
    wait_for_stream();
    return read_people(output_tensors_, output_shape_);
  }

  TensorRtRunner(TensorRtRunner&&) = default;
  // Memberwise assignment would destroy the old runtime before its engine.
  TensorRtRunner& operator=(TensorRtRunner&&) = delete;

 private:
  struct Buffer {
    std::size_t byte_count = 0;
    cuda::PinnedMemory host;
    cuda::DeviceMemory device;
  };

  static void check_success(bool succeeded, const char* function_name) {
    if (succeeded) return;
    const std::string reason = detail::TensorRtLogger::get_instance().take_error();
    throw std::runtime_error(std::string(function_name) + " failed: " + reason);
  }

  void load_engine(const std::string& engine_path) {
    const std::vector<std::uint8_t> plan = read_file(engine_path);
    auto& logger = detail::TensorRtLogger::get_instance();
    runtime_.reset(nvinfer1::createInferRuntime(logger));
    check_success(runtime_ != nullptr, "createInferRuntime");
    engine_.reset(runtime_->deserializeCudaEngine(plan.data(), plan.size()));
    if (!engine_) {
      throw std::runtime_error(engine_path + " is truncated, or is not an engine for this GPU and TensorRT version (" +
                               logger.take_error() + "); build it on this machine with `edgepose convert`");
    }
  }

  TensorInfo describe_tensor(const char* name) const {
    const nvinfer1::Dims dims = engine_->getTensorShape(name);
    TensorInfo info{name, ElementType::other, {}};
    for (std::int32_t axis = 0; axis < dims.nbDims; ++axis) info.shape.push_back(dims.d[axis]);
    if (engine_->getTensorDataType(name) == nvinfer1::DataType::kUINT8) info.type = ElementType::uint8;
    if (engine_->getTensorDataType(name) == nvinfer1::DataType::kFLOAT) info.type = ElementType::float32;
    return info;
  }

  Buffer bind_buffer(const TensorInfo& info, std::size_t element_bytes) {
    const std::size_t byte_count = info.count_elements() * element_bytes;
    Buffer buffer{byte_count, cuda::allocate_pinned_memory(byte_count), cuda::allocate_device_memory(byte_count)};
    std::memset(buffer.host.get(), 0, byte_count);
    check_success(context_->setTensorAddress(info.name.c_str(), buffer.device.get()), "setTensorAddress");
    return buffer;
  }

  void enqueue_inference() {
    const auto enqueue_copy = [this](void* destination, const void* source, std::size_t count, cudaMemcpyKind kind) {
      cuda::check_status(cudaMemcpyAsync(destination, source, count, kind, stream_.get()), "cudaMemcpyAsync");
    };
    enqueue_copy(input_.device.get(), input_.host.get(), input_.byte_count, cudaMemcpyHostToDevice);
    check_success(context_->enqueueV3(stream_.get()), "enqueueV3");
    for (const Buffer& output : outputs_) {
      enqueue_copy(output.host.get(), output.device.get(), output.byte_count, cudaMemcpyDeviceToHost);
    }
  }

  void wait_for_stream() { cuda::check_status(cudaStreamSynchronize(stream_.get()), "cudaStreamSynchronize"); }

  // Members are destroyed in reverse order, so each is declared after those that it uses.
  cuda::Stream stream_ = cuda::create_stream();
  Buffer input_;
  std::vector<Buffer> outputs_;
  std::unique_ptr<nvinfer1::IRuntime> runtime_;
  std::unique_ptr<nvinfer1::ICudaEngine> engine_;
  std::unique_ptr<nvinfer1::IExecutionContext> context_;
  cuda::ExecutableGraph graph_;  // null if the engine cannot be captured
  FrameSize frame_size_{};
  OutputShape output_shape_{};
  OutputTensors output_tensors_;
};

}  // namespace edgepose
