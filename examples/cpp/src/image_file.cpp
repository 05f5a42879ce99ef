#include "image_file.hpp"

#include <algorithm>
#include <csetjmp>
#include <cstdio>  // jpeglib.h needs FILE
#include <iterator>
#include <memory>
#include <stdexcept>
#include <utility>

#include <jpeglib.h>
#include <jerror.h>
#include <libexif/exif-data.h>
#include <png.h>

#include "edgepose/files.hpp"

namespace {

using Bytes = std::vector<std::uint8_t>;

constexpr std::size_t kMaxPixelCount = 8192 * 8192;
constexpr int kTransparentGrey = 128;

// libjpeg and libpng report errors by longjmp, which runs no destructors. So the decoders keep their state in this
// object, which their caller owns.
struct DecodeState {
  std::jmp_buf error_handler;
  std::string error;
  Image image;
  Bytes bgra_pixels;
  int orientation = 1;
};

void allocate_pixels(Image& image, std::size_t height, std::size_t width) {
  const edgepose::FrameSize size{static_cast<int>(height), static_cast<int>(width)};
  if (height * width > kMaxPixelCount) {
    throw std::runtime_error("it is " + edgepose::format_size(size) + ", and the maximum is " +
                             std::to_string(kMaxPixelCount) + " pixels");
  }
  image.size = size;
  image.pixels.resize(height * width * 3);
}

// Returns the orientation, from 1 to 8, in `exif`, which starts with "Exif\0\0". A missing or invalid tag gives 1.
int read_orientation(const Bytes& exif) {
  const std::unique_ptr<ExifData, decltype(&exif_data_unref)> data(
      exif_data_new_from_data(exif.data(), static_cast<unsigned>(exif.size())), exif_data_unref);
  const ExifEntry* entry = data ? exif_content_get_entry(data->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION) : nullptr;
  if (!entry || entry->format != EXIF_FORMAT_SHORT || entry->size < 2) return 1;
  const int orientation = exif_get_short(entry->data, exif_data_get_byte_order(data.get()));
  return orientation >= 1 && orientation <= 8 ? orientation : 1;
}

Image apply_orientation(Image stored, int orientation) {
  if (orientation == 1) return stored;
  const bool is_transposed = orientation >= 5;
  const bool are_rows_reversed = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  const bool are_columns_reversed = orientation == 2 || orientation == 3 || orientation == 7 || orientation == 8;
  Image upright{stored.size, Bytes(stored.pixels.size())};
  if (is_transposed) std::swap(upright.size.height, upright.size.width);
  auto destination = upright.pixels.begin();
  for (int y = 0; y < upright.size.height; ++y) {
    for (int x = 0; x < upright.size.width; ++x) {
      int row = is_transposed ? x : y;
      int column = is_transposed ? y : x;
      if (are_rows_reversed) row = stored.size.height - 1 - row;
      if (are_columns_reversed) column = stored.size.width - 1 - column;
      destination = std::copy_n(stored.pixels.begin() + 3 * (row * stored.size.width + column), 3, destination);
    }
  }
  return upright;
}

[[noreturn]] void handle_jpeg_error(j_common_ptr decoder) {
  auto& state = *static_cast<DecodeState*>(decoder->client_data);
  char message[JMSG_LENGTH_MAX];
  decoder->err->format_message(decoder, message);
  state.error = message;
  std::longjmp(state.error_handler, 1);
}

// libjpeg only warns about missing or corrupt scan data, and substitutes grey pixels.
void handle_jpeg_message(j_common_ptr decoder, int /*level*/) {
  for (const int code : {JWRN_JPEG_EOF, JWRN_HIT_MARKER, JWRN_MUST_RESYNC, JWRN_HUFF_BAD_CODE}) {
    if (decoder->err->msg_code == code) handle_jpeg_error(decoder);
  }
}

// The default settings of libjpeg-turbo are also Pillow's and OpenCV's, so all three decode the same pixels.
void decode_jpeg(const Bytes& file, DecodeState& state) {
  jpeg_error_mgr errors{};
  jpeg_decompress_struct decoder{};
  decoder.err = jpeg_std_error(&errors);
  decoder.client_data = &state;
  errors.error_exit = handle_jpeg_error;
  errors.emit_message = handle_jpeg_message;
  const std::unique_ptr<jpeg_decompress_struct, decltype(&jpeg_destroy_decompress)> guard(&decoder,
                                                                                          jpeg_destroy_decompress);
  if (setjmp(state.error_handler)) throw std::runtime_error(state.error);

  jpeg_create_decompress(&decoder);
  jpeg_mem_src(&decoder, file.data(), file.size());
  jpeg_save_markers(&decoder, JPEG_APP0 + 1, 0xFFFF);
  jpeg_read_header(&decoder, TRUE);
  for (auto marker = decoder.marker_list; marker && state.orientation == 1; marker = marker->next) {
    state.orientation = read_orientation(Bytes(marker->data, marker->data + marker->data_length));
  }
  allocate_pixels(state.image, decoder.image_height, decoder.image_width);
  decoder.out_color_space = JCS_EXT_BGR;
  jpeg_start_decompress(&decoder);
  while (decoder.output_scanline < decoder.output_height) {
    JSAMPROW row = &state.image.pixels[std::size_t{3} * decoder.output_width * decoder.output_scanline];
    jpeg_read_scanlines(&decoder, &row, 1);
  }
}

[[noreturn]] void handle_png_error(png_structp decoder, const char* message) {
  auto& state = *static_cast<DecodeState*>(png_get_error_ptr(decoder));
  state.error = message;
  std::longjmp(state.error_handler, 1);
}

// Blends `bgra` with grey into `bgr`. A constant alpha is only a padding byte, and is ignored.
void composite_on_grey(const Bytes& bgra, Bytes& bgr) {
  bool is_alpha_constant = true;
  for (std::size_t index = 3; index < bgra.size(); index += 4) is_alpha_constant &= bgra[index] == bgra[3];
  for (std::size_t index = 0; index < bgr.size(); ++index) {
    const std::uint8_t* pixel = &bgra[index / 3 * 4];
    const int alpha = is_alpha_constant ? 255 : pixel[3];
    bgr[index] = static_cast<std::uint8_t>((pixel[index % 3] * alpha + kTransparentGrey * (255 - alpha) + 127) / 255);
  }
}

// libpng's simplified API is not used, because it applies gamma correction.
void decode_png(const Bytes& file, DecodeState& state) {
  struct Decoder {
    png_structp png;
    png_infop info;
    ~Decoder() { png_destroy_read_struct(&png, &info, nullptr); }
  };
  const auto ignore_warning = [](png_structp, const char*) {};
  const png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, &state, handle_png_error, ignore_warning);
  Decoder decoder{png, png_create_info_struct(png)};
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> stream(
      fmemopen(const_cast<std::uint8_t*>(file.data()), file.size(), "rb"), std::fclose);
  if (!decoder.info || !stream) throw std::bad_alloc();
  if (setjmp(state.error_handler)) throw std::runtime_error(state.error);

  png_init_io(png, stream.get());
  png_read_info(png, decoder.info);
  if (png_get_bit_depth(png, decoder.info) > 8) throw std::runtime_error("it has 16 bits per sample");
  const std::size_t height = png_get_image_height(png, decoder.info);
  const std::size_t width = png_get_image_width(png, decoder.info);
  allocate_pixels(state.image, height, width);
  state.bgra_pixels.resize(height * width * 4);
  png_set_expand(png);
  png_set_gray_to_rgb(png);
  png_set_bgr(png);
  png_set_add_alpha(png, 0xFF, PNG_FILLER_AFTER);
  for (int pass_count = png_set_interlace_handling(png); pass_count > 0; --pass_count) {
    for (std::size_t row = 0; row < height; ++row) png_read_row(png, &state.bgra_pixels[row * width * 4], nullptr);
  }
  png_read_end(png, decoder.info);
  composite_on_grey(state.bgra_pixels, state.image.pixels);

  png_uint_32 exif_size = 0;
  png_bytep exif_data = nullptr;
  if (png_get_eXIf_1(png, decoder.info, &exif_size, &exif_data)) {
    Bytes exif{'E', 'x', 'i', 'f', 0, 0};
    std::copy_n(exif_data, exif_size, std::back_inserter(exif));
    state.orientation = read_orientation(exif);
  }
}

}  // namespace

Image read_image(const std::string& path) {
  const Bytes file = edgepose::read_file(path);
  DecodeState state;
  try {
    if (file.size() >= 2 && file[0] == 0xFF && file[1] == 0xD8) {
      decode_jpeg(file, state);
    } else if (file.size() >= 8 && png_sig_cmp(file.data(), 0, 8) == 0) {
      decode_png(file, state);
    } else {
      throw std::runtime_error("its format is not recognised");
    }
  } catch (const std::runtime_error& error) {
    throw std::runtime_error("cannot decode " + path + " (" + error.what() + "); use a complete 8-bit JPEG or PNG");
  }
  return apply_orientation(std::move(state.image), state.orientation);
}
