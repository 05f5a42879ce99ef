// Reads poses from the output tensors that nvinfer attaches to a frame.
#pragma once

#include <gst/gst.h>  // gstnvdsinfer.h needs it, and does not include it
#include <gstnvdsinfer.h>
#include <gstnvdsmeta.h>

#include <optional>
#include <vector>

#include "edgepose/tensor_info.hpp"
#include "frame_mapping.hpp"

namespace edgepose {

// Returns the people in `meta`, in the pixels of the frame that nvinfer received, which has `frame_size`.
inline std::vector<Person> read_tensor_meta(const NvDsInferTensorMeta& meta, FrameSize frame_size) {
  std::vector<TensorInfo> outputs;
  OutputTensors tensors;
  for (guint index = 0; index < meta.num_output_layers; ++index) {
    const NvDsInferLayerInfo& layer = meta.output_layers_info[index];
    TensorInfo info{layer.layerName, layer.dataType == FLOAT ? ElementType::float32 : ElementType::other, {1}};
    // inferDims omits the batch dimension.
    for (guint axis = 0; axis < layer.inferDims.numDims; ++axis) info.shape.push_back(layer.inferDims.d[axis]);
    outputs.push_back(info);
    tensors.set_tensor(info.name, static_cast<const float*>(meta.out_buf_ptrs_host[index]));
  }
  std::vector<Person> people = read_people(tensors, read_output_shape(outputs, "model-engine-file"));
  const FrameSize input_size{static_cast<int>(meta.network_info.height), static_cast<int>(meta.network_info.width)};
  map_to_frame(people, {input_size, meta.maintain_aspect_ratio != 0, meta.symmetric_padding != 0}, frame_size);
  return people;
}

// Returns the people that the nvinfer element with `unique_id` found in `frame`, or nothing if it skipped the frame.
// `frame_size` is the size of the frame at that element's input.
inline std::optional<std::vector<Person>> read_frame_meta(const NvDsFrameMeta& frame, guint unique_id,
                                                          FrameSize frame_size) {
  for (const NvDsMetaList* node = frame.frame_user_meta_list; node; node = node->next) {
    const auto& user_meta = *static_cast<const NvDsUserMeta*>(node->data);
    if (user_meta.base_meta.meta_type != NVDSINFER_TENSOR_OUTPUT_META) continue;
    const auto& tensor_meta = *static_cast<const NvDsInferTensorMeta*>(user_meta.user_meta_data);
    if (tensor_meta.unique_id == unique_id) return read_tensor_meta(tensor_meta, frame_size);
  }
  return std::nullopt;
}

}  // namespace edgepose
