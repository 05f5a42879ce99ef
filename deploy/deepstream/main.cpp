// Prints the poses in each frame of a video file or stream as a line of JSON.
#include <gst/gst.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <system_error>

#include "edgepose/files.hpp"
#include "edgepose/program.hpp"
#include "tensor_meta.hpp"

namespace {

// The source and the configuration's path are set as properties, so they are never parsed as pipeline syntax.
constexpr char kPipeline[] =
    "uridecodebin name=source ! nvvideoconvert ! video/x-raw(memory:NVMM),format=NV12 ! muxer.sink_0 "
    "nvstreammux name=muxer batch-size=1 ! nvinfer name=inference ! fakesink sync=false";

template <typename Object>
using ObjectPointer = std::unique_ptr<Object, decltype(&gst_object_unref)>;

struct PipelineDeleter {
  void operator()(GstElement* pipeline) const {
    gst_element_set_state(pipeline, GST_STATE_NULL);
    gst_object_unref(pipeline);
  }
};
using Pipeline = std::unique_ptr<GstElement, PipelineDeleter>;

struct ProbeContext {
  std::FILE* output;
  guint unique_id;
};

ObjectPointer<GstElement> get_element(const Pipeline& pipeline, const char* name) {
  return {gst_bin_get_by_name(GST_BIN(pipeline.get()), name), gst_object_unref};
}

void print_batch(const NvDsBatchMeta& batch, const ProbeContext& context) {
  for (const NvDsMetaList* node = batch.frame_meta_list; node; node = node->next) {
    const auto& frame = *static_cast<const NvDsFrameMeta*>(node->data);
    // The new muxer does not scale. After the legacy muxer, use pipeline_height and pipeline_width instead.
    const edgepose::FrameSize size{static_cast<int>(frame.source_frame_height),
                                   static_cast<int>(frame.source_frame_width)};
    const auto people = edgepose::read_frame_meta(frame, context.unique_id, size);
    if (!people) continue;
    std::optional<double> time_seconds;
    if (GST_CLOCK_TIME_IS_VALID(frame.buf_pts)) time_seconds = static_cast<double>(frame.buf_pts) / GST_SECOND;
    edgepose::write_line(context.output, edgepose::format_json(*people, time_seconds));
  }
}

GstPadProbeReturn handle_buffer(GstPad* pad, GstPadProbeInfo* info, gpointer context) {
  try {
    const NvDsBatchMeta* batch = gst_buffer_get_nvds_batch_meta(GST_PAD_PROBE_INFO_BUFFER(info));
    if (batch) print_batch(*batch, *static_cast<const ProbeContext*>(context));
    return GST_PAD_PROBE_OK;
  } catch (const std::exception& error) {  // it must not propagate into GStreamer's C code
    GST_ELEMENT_ERROR(GST_PAD_PARENT(pad), STREAM, FAILED, ("%s", error.what()), (nullptr));
    return GST_PAD_PROBE_REMOVE;
  }
}

// Returns `source` if it is a URI, and otherwise the URI of the file at that path.
std::string convert_to_uri(const char* source) {
  if (gst_uri_is_valid(source) && !g_file_test(source, G_FILE_TEST_EXISTS)) return source;
  if (access(source, R_OK) != 0) {
    throw std::system_error(errno, std::generic_category(), std::string("cannot read ") + source);
  }
  g_autofree gchar* absolute_path = g_canonicalize_filename(source, nullptr);
  g_autofree gchar* uri = g_filename_to_uri(absolute_path, nullptr, nullptr);
  return uri;
}

Pipeline create_pipeline(const char* config_path, const char* source) {
  edgepose::read_file(config_path);  // reports the cause, which nvinfer's error does not
  const std::string uri = convert_to_uri(source);
  g_autoptr(GError) error = nullptr;
  Pipeline pipeline(gst_parse_launch_full(kPipeline, nullptr, GST_PARSE_FLAG_FATAL_ERRORS, &error));
  if (error) throw std::runtime_error(std::string(error->message) + "; check that DeepStream is installed");
  g_object_set(get_element(pipeline, "source").get(), "uri", uri.c_str(), nullptr);
  g_object_set(get_element(pipeline, "inference").get(), "config-file-path", config_path, nullptr);
  return pipeline;
}

// Plays `pipeline` until the end of the stream. Throws at its first error.
void run_pipeline(const Pipeline& pipeline) {
  const ObjectPointer<GstBus> bus(gst_element_get_bus(pipeline.get()), gst_object_unref);
  const bool has_started = gst_element_set_state(pipeline.get(), GST_STATE_PLAYING) != GST_STATE_CHANGE_FAILURE;
  const auto types = static_cast<GstMessageType>(GST_MESSAGE_ERROR | GST_MESSAGE_EOS);
  g_autoptr(GstMessage) message = gst_bus_timed_pop_filtered(bus.get(), has_started ? GST_CLOCK_TIME_NONE : 0, types);
  if (!message) throw std::runtime_error("the pipeline did not start; set GST_DEBUG=2 to see the cause");
  if (GST_MESSAGE_TYPE(message) == GST_MESSAGE_EOS) return;
  g_autoptr(GError) error = nullptr;
  gst_message_parse_error(message, &error, nullptr);  // the debug text can contain the URI's password
  throw std::runtime_error(std::string(GST_MESSAGE_SRC_NAME(message)) + ": " + error->message);
}

// Returns a stream on the original stdout, and redirects stdout to stderr, because DeepStream logs to both.
std::FILE* reserve_stdout() {
  std::FILE* output = fdopen(dup(STDOUT_FILENO), "w");
  if (!output || dup2(STDERR_FILENO, STDOUT_FILENO) < 0) {
    throw std::system_error(errno, std::generic_category(), "cannot redirect stdout");
  }
  return output;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    if (argc != 3) throw std::invalid_argument(std::string("usage: ") + argv[0] + " NVINFER_CONFIG PATH_OR_URI");
    ProbeContext context{reserve_stdout(), 0};
    // The legacy muxer scales every stream to a size that must be known in advance.
    g_setenv("USE_NEW_NVSTREAMMUX", "yes", TRUE);
    gst_init(nullptr, nullptr);

    const Pipeline pipeline = create_pipeline(argv[1], argv[2]);
    const auto inference = get_element(pipeline, "inference");
    g_object_get(inference.get(), "unique-id", &context.unique_id, nullptr);
    const ObjectPointer<GstPad> pad(gst_element_get_static_pad(inference.get(), "src"), gst_object_unref);
    gst_pad_add_probe(pad.get(), GST_PAD_PROBE_TYPE_BUFFER, handle_buffer, &context, nullptr);
    run_pipeline(pipeline);
    return 0;
  } catch (const std::exception& error) {
    return edgepose::report_error(error);
  }
}
