// What the checks of `welter doctor --check` have in common.
#pragma once

#include <string>
#include <vector>

#include "bench/rig.hpp"
#include "welter/error.hpp"

namespace welter::cli {

template <class Value>
Buffer upload(const std::vector<Value>& values, const bench::Rig& rig) {
  Buffer buffer(values.size() * sizeof(Value), rig.queue().device);
  copy_bytes(std::as_bytes(std::span(values)), buffer.data(), rig.queue());
  rig.wait();
  return buffer;
}

template <class Value>
std::vector<Value> download(const Buffer& buffer, std::int64_t count, const bench::Rig& rig) {
  std::vector<Value> values(count);
  rig.wait();
  copy_bytes(buffer.span().first(count * sizeof(Value)), reinterpret_cast<std::byte*>(values.data()), rig.queue());
  rig.wait();
  return values;
}

inline void require(bool is_right, const std::string& what) {
  if (!is_right) throw Error(what + " came out wrong. Do not use this device, and report this");
}

}  // namespace welter::cli
