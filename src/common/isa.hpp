#pragma once

#include <cstdlib>
#include <string>

#include "welter/error.hpp"

namespace welter {

/// The kernels whose instruction set an environment variable names, or else `fastest`. `supported` holds pointers.
template <class Kernels, class Supported>
const Kernels& kernels_named_by(const char* variable, const Supported& supported, const Kernels& fastest) {
  const char* wanted = std::getenv(variable);
  if (wanted == nullptr || *wanted == '\0') return fastest;
  std::string names;
  for (const Kernels* kernels : supported) {
    if (std::string_view(wanted) == kernels->name) return *kernels;
    names.append(" ").append(kernels->name);
  }
  throw Error(std::string(variable) + " must be one that this processor runs:" + names);
}

}  // namespace welter
