// Choosing among the builds of a set of kernels. `Kernels` has the members `name` and `isa`.
#pragma once

#include <cstdlib>
#include <string>
#include <vector>

#include "base/simd/isa.hpp"
#include "welter/error.hpp"

namespace welter::simd {

inline Isa widest_isa() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__builtin_cpu_supports("bmi2")) {
    return Isa::portable;
  }
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512vl")) return Isa::avx2;
  return __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512vbmi2") ? Isa::avx512_vbmi2
                                                                                       : Isa::avx512;
#elif defined(__aarch64__)
  return Isa::neon;
#else
  return Isa::portable;
#endif
}

/// Those of the builds that this processor runs, in the same order.
template <class Kernels>
std::vector<const Kernels*> supported(std::vector<const Kernels*> builds) {
  std::erase_if(builds, [](const Kernels* kernels) { return kernels->isa > widest_isa(); });
  return builds;
}

/// The build that an environment variable names, or else the last.
template <class Kernels>
const Kernels& choose(const char* variable, const std::vector<const Kernels*>& builds) {
  const char* wanted = std::getenv(variable);
  if (wanted == nullptr || *wanted == '\0') return *builds.back();
  std::string names;
  for (const Kernels* kernels : builds) {
    if (std::string_view(wanted) == kernels->name) return *kernels;
    names.append(" ").append(kernels->name);
  }
  throw Error(std::string(variable) + " must be one that this processor runs:" + names);
}

}  // namespace welter::simd
