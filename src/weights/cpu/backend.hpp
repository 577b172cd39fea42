#pragma once

#include "weights/layout/backend.hpp"

namespace welter::cpu {

const layout::Backend& backend();

}  // namespace welter::cpu
