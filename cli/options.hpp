// Options that several subcommands take.
#pragma once

#include <CLI/CLI.hpp>
#include <iostream>
#include <string>
#include <vector>

#include "base/driver.hpp"
#include "base/text.hpp"
#include "welter/device.hpp"
#include "welter/error.hpp"

namespace welter::cli {

inline constexpr std::int64_t kMostTokens = 1 << 16;
inline constexpr int kMostThreads = 1024;

/// Turns a name that does not parse into a usage error.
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

/// Each text is a count, or a range FIRST:LAST or FIRST:LAST:STEP.
inline std::vector<std::int64_t> parse_tokens(const std::vector<std::string>& texts) {
  std::vector<std::int64_t> counts;
  for (const std::string& text : texts) {
    const auto refuse = [&](const std::string& why) { throw CLI::ValidationError("--tokens", printable(text) + why); };
    std::vector<std::int64_t> numbers;
    for (const std::string& part : CLI::detail::split(text + ":", ':')) {
      std::int64_t& number = numbers.emplace_back();
      if (!CLI::detail::lexical_cast(part, number) || number < 1 || number > kMostTokens || numbers.size() > 3) {
        refuse(" is not a count or FIRST:LAST:STEP, with numbers from 1 to " + std::to_string(kMostTokens));
      }
    }
    const std::int64_t last = numbers.size() > 1 ? numbers[1] : numbers[0];
    const std::int64_t step = numbers.size() > 2 ? numbers[2] : 1;
    if (last < numbers[0]) refuse(" ends before it begins: a range is FIRST:LAST:STEP");
    for (std::int64_t count = numbers[0]; count <= last; count += step) counts.push_back(count);
    if (std::ssize(counts) > kMostTokens) refuse(" makes more than " + std::to_string(kMostTokens) + " counts");
  }
  return counts;
}

inline Device parse_device(const std::string& name) {
  if (name.empty()) {
    const DriverStatus driver = driver_status();
    if (driver.problem.empty()) return Device::cuda(0);
    if (driver.driver_version != 0) std::cerr << "welter: warning: using the CPU, since " << driver.problem << '\n';
    return Device::cpu();
  }
  if (name == "cpu") return Device::cpu();
  if (name == "cuda") return Device::cuda(0);
  int index = -1;
  if (name.starts_with("cuda:") && CLI::detail::lexical_cast(name.substr(5), index) && index >= 0) {
    return Device::cuda(index);
  }
  throw CLI::ValidationError("--device", "a device is cpu, cuda or cuda:N");
}

}  // namespace welter::cli
