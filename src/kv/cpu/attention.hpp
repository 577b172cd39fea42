#pragma once

#include "kv/attention.hpp"

namespace welter::cpu {

void attend(const kv::AttentionJob& job, const Queue& queue);

}  // namespace welter::cpu
