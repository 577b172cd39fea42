#pragma once

namespace welter::cuda {

/// A `__global__` function as host code names it. Only `launch` may call it, which checks the arguments' types.
template <class... Parameters>
using KernelPointer = void (*)(Parameters...);

}  // namespace welter::cuda
