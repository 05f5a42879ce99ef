cmake_minimum_required(VERSION 3.16)
project(edgepose_cpp LANGUAGES CXX)

# Each library below is header-only, and is defined if its runtime is installed.
add_library(edgepose_headers INTERFACE)
target_include_directories(edgepose_headers INTERFACE include)
target_compile_features(edgepose_headers INTERFACE cxx_std_17)

# ONNX Runtime's own CMake package is not used: conda-forge's names a directory that lacks the headers.
find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_cxx_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session)
find_library(ONNXRUNTIME_LIBRARY onnxruntime)
if(ONNXRUNTIME_INCLUDE_DIR AND ONNXRUNTIME_LIBRARY)
  add_library(edgepose_onnxruntime INTERFACE)
  target_include_directories(edgepose_onnxruntime SYSTEM INTERFACE ${ONNXRUNTIME_INCLUDE_DIR})
  target_link_libraries(edgepose_onnxruntime INTERFACE edgepose_headers ${ONNXRUNTIME_LIBRARY})
  # conda-forge's library needs its own, newer libstdc++, which the program's run path finds at load time.
  target_link_options(edgepose_onnxruntime INTERFACE LINKER:--allow-shlib-undefined)
else()
  message(STATUS "ONNX Runtime was not found, so its runner is not built")
endif()

# FindCUDAToolkit needs CMake 3.17, and JetPack 5 has 3.16.
find_path(TENSORRT_INCLUDE_DIR NvInferRuntime.h)
find_library(TENSORRT_LIBRARY nvinfer)
find_path(CUDA_INCLUDE_DIR cuda_runtime_api.h PATHS /usr/local/cuda/include)
find_library(CUDA_RUNTIME_LIBRARY cudart PATHS /usr/local/cuda/lib64)
if(TENSORRT_INCLUDE_DIR AND TENSORRT_LIBRARY AND CUDA_INCLUDE_DIR AND CUDA_RUNTIME_LIBRARY)
  add_library(edgepose_tensorrt INTERFACE)
  target_include_directories(edgepose_tensorrt SYSTEM INTERFACE ${TENSORRT_INCLUDE_DIR} ${CUDA_INCLUDE_DIR})
  target_link_libraries(edgepose_tensorrt INTERFACE edgepose_headers ${TENSORRT_LIBRARY} ${CUDA_RUNTIME_LIBRARY})
else()
  message(STATUS "TensorRT or CUDA was not found, so the TensorRT runner is not built")
endif()

# A project that calls add_subdirectory on this one gets only the libraries.
if(NOT CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  return()
endif()

if(NOT TARGET edgepose_onnxruntime AND NOT TARGET edgepose_tensorrt)
  message(FATAL_ERROR "Neither ONNX Runtime nor TensorRT was found. Set CMAKE_PREFIX_PATH to the directory of one.")
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
add_compile_options(-Wall -Wextra -Wpedantic -Wconversion -Wshadow)

find_package(JPEG REQUIRED)
find_package(PNG REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(EXIF REQUIRED IMPORTED_TARGET libexif)
add_library(image_file STATIC src/image_file.cpp)
target_link_libraries(image_file PUBLIC edgepose_headers PRIVATE JPEG::JPEG PNG::PNG PkgConfig::EXIF)

if(TARGET edgepose_onnxruntime)
  add_executable(pose_onnxruntime src/main.cpp)
  target_link_libraries(pose_onnxruntime PRIVATE edgepose_onnxruntime image_file)
endif()
if(TARGET edgepose_tensorrt)
  add_executable(pose_tensorrt src/main.cpp)
  target_compile_definitions(pose_tensorrt PRIVATE EDGEPOSE_USE_TENSORRT)
  target_link_libraries(pose_tensorrt PRIVATE edgepose_tensorrt image_file)
endif()
