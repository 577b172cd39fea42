#include "weights/linear/norm.hpp"

#include "binding.hpp"

namespace welter::python {

void bind_norm(nb::module_& module) {
  using namespace nb::literals;
  module.attr("MOST_NORM_WIDTH") = kMostNormWidth;
  module.def(
      "add_rms_norm",
      [](Address x, Address residual, Address weight, Address y, Address sum, std::int64_t tokens, std::int64_t width,
         float epsilon, const Queue& queue) {
        add_rms_norm({pointer_at<const Bf16>(x), pointer_at<const Bf16>(residual), pointer_at<const Bf16>(weight),
                      pointer_at<Bf16>(y), pointer_at<Bf16>(sum), tokens, width, epsilon},
                     queue);
      },
      "x"_a, "residual"_a, "weight"_a, "y"_a, "sum"_a, "tokens"_a, "width"_a, "epsilon"_a, "queue"_a, WithoutGil());
}

}  // namespace welter::python
