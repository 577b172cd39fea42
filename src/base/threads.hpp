#pragma once

#include <omp.h>

#include "welter/device.hpp"

namespace welter::cpu {

inline int thread_count(const Queue& queue) { return queue.threads > 0 ? queue.threads : omp_get_max_threads(); }

}  // namespace welter::cpu
