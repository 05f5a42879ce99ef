// What passes between the driver for the CPU and a library of kernels that were compiled as host code.
#pragma once

#include <cstring>
#include <functional>
#include <tuple>
#include <type_traits>
#include <vector>

struct Launch {
  std::function<void()> run;
  std::vector<const void*> reads, writes;
};

// Reads one argument where a GPU would look for it: at the next multiple of its alignment.
template <class Argument>
Argument unpack(const char* buffer, size_t size, size_t& offset, Launch& launch) {
  Argument value{};
  offset = (offset + alignof(Argument) - 1) / alignof(Argument) * alignof(Argument) + sizeof value;
  if (offset <= size) std::memcpy(&value, buffer + offset - sizeof value, sizeof value);
  if constexpr (std::is_pointer_v<Argument>)
    (std::is_const_v<std::remove_pointer_t<Argument>> ? launch.reads : launch.writes).push_back(value);
  return value;
}

template <class... Arguments>
bool bind(void (*kernel)(Arguments...), const char* buffer, size_t size, Launch& launch) {
  size_t offset = 0;
  const std::tuple<Arguments...> arguments{unpack<Arguments>(buffer, size, offset, launch)...};
  launch.run = [=] { std::apply(kernel, arguments); };
  return offset == size;
}

using Binder = bool(const char*, size_t, Launch&);
#define EXPORT_KERNEL(name) \
  extern "C" bool bind_##name(const char* buffer, size_t size, Launch& launch) { return bind(name, buffer, size, launch); }
