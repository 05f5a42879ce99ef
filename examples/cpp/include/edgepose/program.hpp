// Output and error reporting for a command-line program.
#pragma once

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <exception>
#include <string>
#include <system_error>

namespace edgepose {

// Writes `line` and a newline to `stream`, and flushes it. Throws std::system_error on failure.
inline void write_line(std::FILE* stream, const std::string& line) {
  if (std::fprintf(stream, "%s\n", line.c_str()) < 0 || std::fflush(stream) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot write the poses");
  }
}

// Prints `error` to stderr as one line, and returns the exit status for it.
inline int report_error(const std::exception& error) {
  std::string message = error.what();
  std::replace(message.begin(), message.end(), '\n', ' ');
  std::fprintf(stderr, "edgepose: %s\n", message.c_str());
  return 2;
}

}  // namespace edgepose
