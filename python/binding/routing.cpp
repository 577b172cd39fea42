#include "welter/routing.hpp"

#include "binding.hpp"

namespace welter::python {

void bind_routing(nb::module_& module) {
  using namespace nb::literals;
  module.def(
      "sort_choices",
      [](Address choices, std::size_t tokens, int top_k, Address token_ends, std::size_t experts, Address places,
         Address sources, Address weights, Address scales, const Queue& queue) {
        const RowOrder order{span_at<std::int32_t>(token_ends, experts), pointer_at<std::int32_t>(places),
                             pointer_at<std::int32_t>(sources), pointer_at<const float>(weights),
                             pointer_at<float>(scales)};
        sort_choices(span_at<const std::int32_t>(choices, tokens * top_k), top_k, order, queue);
      },
      "choices"_a, "tokens"_a, "top_k"_a, "token_ends"_a, "experts"_a, "places"_a, "sources"_a, "weights"_a, "scales"_a,
      "queue"_a, WithoutGil());
  module.def(
      "spread_tokens",
      [](Address places, std::int64_t tokens, std::int64_t top_k, std::int64_t width, Address x, Address rows,
         const Queue& queue) {
        spread_tokens({pointer_at<const std::int32_t>(places), tokens, top_k, width}, pointer_at<const Bf16>(x),
                      pointer_at<Bf16>(rows), queue);
      },
      "places"_a, "tokens"_a, "top_k"_a, "width"_a, "x"_a, "rows"_a, "queue"_a, WithoutGil());
  module.def(
      "combine_rows",
      [](Address places, std::int64_t tokens, std::int64_t top_k, std::int64_t width, Address rows, Address weights,
         Address y, const Queue& queue) {
        combine_rows({pointer_at<const std::int32_t>(places), tokens, top_k, width}, pointer_at<const Bf16>(rows),
                     pointer_at<const float>(weights), pointer_at<Bf16>(y), queue);
      },
      "places"_a, "tokens"_a, "top_k"_a, "width"_a, "rows"_a, "weights"_a, "y"_a, "queue"_a, WithoutGil());
}

}  // namespace welter::python
