// Options that several subcommands take.
#pragma once

#include <CLI/App.hpp>
#include <string>
#include <vector>

#include "welter/device.hpp"
#include "welter/error.hpp"

namespace welter::cli {

inline constexpr std::int64_t kMostTokens = 1 << 16;
inline constexpr int kMostThreads = 1024;

/// Makes a name that does not parse a matter of usage.
template <class Parse>
auto parse_each(const std::string& flag, const std::vector<std::string>& texts, Parse parse) {
  std::vector<decltype(parse(texts.front()))> values;
  try {
    for (const std::string& text : texts) values.push_back(parse(text));
  } catch (const Error& error) {
    throw CLI::ValidationError(flag, error.what());
  }
  return values;
}

inline Device parse_device(const std::string& name) {
  if (name.empty()) return gpu_count() > 0 ? Device::cuda(0) : Device::cpu();
  if (name == "cpu") return Device::cpu();
  if (name == "cuda") return Device::cuda(0);
  int index = -1;
  if (name.starts_with("cuda:") && CLI::detail::lexical_cast(name.substr(5), index) && index >= 0) {
    return Device::cuda(index);
  }
  throw CLI::ValidationError("--device", "a device is cpu, cuda or cuda:N");
}

}  // namespace welter::cli
