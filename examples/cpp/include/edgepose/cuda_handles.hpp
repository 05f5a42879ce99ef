// Owning handles for the CUDA runtime's resources.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>

namespace edgepose::cuda {

// Throws unless `status`, the result of the function `function_name`, is cudaSuccess.
inline void check_status(cudaError_t status, const char* function_name) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string(function_name) + " failed: " + cudaGetErrorString(status));
  }
}

template <typename Pointer, cudaError_t (*Destroy)(Pointer)>
struct Deleter {
  void operator()(Pointer pointer) const { Destroy(pointer); }
};

template <typename Pointer, cudaError_t (*Destroy)(Pointer)>
using Handle = std::unique_ptr<std::remove_pointer_t<Pointer>, Deleter<Pointer, Destroy>>;

using DeviceMemory = Handle<void*, cudaFree>;
using PinnedMemory = Handle<void*, cudaFreeHost>;
using Stream = Handle<cudaStream_t, cudaStreamDestroy>;
using Graph = Handle<cudaGraph_t, cudaGraphDestroy>;
using ExecutableGraph = Handle<cudaGraphExec_t, cudaGraphExecDestroy>;

inline DeviceMemory allocate_device_memory(std::size_t byte_count) {
  void* memory = nullptr;
  check_status(cudaMalloc(&memory, byte_count), "cudaMalloc");
  return DeviceMemory(memory);
}

inline PinnedMemory allocate_pinned_memory(std::size_t byte_count) {
  void* memory = nullptr;
  check_status(cudaMallocHost(&memory, byte_count), "cudaMallocHost");
  return PinnedMemory(memory);
}

inline Stream create_stream() {
  cudaStream_t stream = nullptr;
  check_status(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
  return Stream(stream);
}

// Captures the work that `enqueue()` submits to `stream`, without running it. Returns null if it cannot be captured.
template <typename Function>
ExecutableGraph capture_graph(cudaStream_t stream, const Function& enqueue) {
  check_status(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "cudaStreamBeginCapture");
  bool is_complete = true;
  try {
    enqueue();
  } catch (const std::exception&) {
    is_complete = false;  // replaying a partial capture would return stale outputs
  }
  cudaGraph_t captured = nullptr;
  const cudaError_t end_status = cudaStreamEndCapture(stream, &captured);
  const Graph graph(captured);
  cudaGraphExec_t executable = nullptr;
  if (!is_complete || end_status != cudaSuccess ||
      cudaGraphInstantiateWithFlags(&executable, graph.get(), 0) != cudaSuccess) {
    cudaGetLastError();  // resets the error, which TensorRT would otherwise report at its next launch
    return nullptr;
  }
  return ExecutableGraph(executable);
}

}  // namespace edgepose::cuda
