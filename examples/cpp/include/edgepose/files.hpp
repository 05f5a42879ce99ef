#pragma once

#include <cerrno>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>
#include <system_error>
#include <vector>

namespace edgepose {

// Returns the content of the regular file at `path`. Throws std::system_error if it cannot be read.
inline std::vector<std::uint8_t> read_file(const std::string& path) {
  std::error_code error;
  const auto byte_count = std::filesystem::file_size(path, error);
  if (error) throw std::system_error(error, "cannot read " + path);
  std::vector<std::uint8_t> bytes(byte_count);
  std::ifstream file(path, std::ios::binary);
  if (!file.read(reinterpret_cast<char*>(bytes.data()), static_cast<std::streamsize>(byte_count))) {
    throw std::system_error(errno, std::generic_category(), "cannot read " + path);
  }
  return bytes;
}

}  // namespace edgepose
