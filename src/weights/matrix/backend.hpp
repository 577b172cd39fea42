#pragma once

#include "weights/layout/backend.hpp"

namespace welter {

/// Throws if the device does not exist, or is a GPU too old for the kernels.
const layout::Backend& backend_for(Device device);

}  // namespace welter
