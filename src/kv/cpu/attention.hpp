#pragma once

#include "kv/attention.hpp"

namespace welter::cpu {

void attend(const kv::Attention& attention, const Queue& queue);

}  // namespace welter::cpu
