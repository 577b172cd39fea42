// A packed matrix that is ready to multiply: what an engine holds for each layer.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "welter/decode_ahead.hpp"
#include "welter/merge.hpp"

#pragma GCC visibility push(default)
namespace welter {

enum class Mode : std::int32_t {
  fast,            ///< The plan, else the built-in rule.
  exact,           ///< The caller's `ExactSchedules`, else decoding for a BF16 product.
  batch_invariant  ///< A token's output does not depend on how many others share the product.
};

/// Turns token counts into schedules on one device. The rule takes longer than a launch, so matrices that it cannot
/// tell apart share its answers. Threads may share a scheduler.
class Scheduler {
 public:
  struct Route {
    Schedule alone;
    std::optional<Choice> ahead;  ///< In a `Pass`, if the plan decodes this product ahead.
  };

  explicit Scheduler(Device device, Plan plan = {});
  ~Scheduler();

  [[nodiscard]] Device device() const;
  [[nodiscard]] Plan plan() const;
  /// Later products of every `Linear` with this scheduler follow `plan`. Their workspaces may differ.
  void follow(Plan plan);
  /// With `pdl` on where it applies, so no kernel may still be writing the matrix. `parts` is what `Mode::exact`
  /// found in its table.
  [[nodiscard]] Route route(const MatrixInfo& matrix, std::int64_t tokens, Mode mode, int parts = 0) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// For the matrices of one shape: into how many parts the caller's own BF16 product was seen to cut each sum, as
/// `schedule_in_parts` does. That holds for contiguous operands on 256-byte boundaries, since cuBLAS chooses by those
/// too.
class ExactSchedules {
 public:
  ExactSchedules();
  ~ExactSchedules();

  /// 0 for `parts` records that it adds in some other way.
  void set(std::int64_t tokens, bool has_bias, int parts);
  [[nodiscard]] std::optional<int> find(std::int64_t tokens, bool has_bias) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

struct LinearOptions {
  Epilogue epilogue = Epilogue::none;
  Mode mode = Mode::fast;
  std::shared_ptr<const Scheduler> scheduler{};   ///< If null, the device's built-in rule.
  std::shared_ptr<const ExactSchedules> exact{};  ///< If null, `Mode::exact` always decodes.
  std::vector<PartRows> parts{};                  ///< What was merged. If empty, one part is all of the matrix.
};

/// It never changes, so threads may share it, and a copy shares its bytes. On a GPU its products never allocate device
/// memory or synchronise. Every function takes a product's epilogue from the `Linear`, not from the `Product`.
class Linear {
 public:
  /// Borrows bytes that `device` can read, that are written by now, and that outlive this object and its copies.
  Linear(const PackedView& matrix, Device device, LinearOptions options = {});
  /// Packs `weights` in memory of its own: in `layout`, or in `dense` if that is not `worth_packing`. Waits for the
  /// queue.
  Linear(const DenseView& weights, Layout layout, const Queue& queue, LinearOptions options = {});
  /// Likewise from a bundle's tensors, which are merged as the epilogue needs.
  Linear(const TensorReader& reader, std::span<const std::size_t> tensors, Layout layout, const Queue& queue,
         const LinearOptions& options = {});

  [[nodiscard]] const PackedView& view() const { return view_; }
  [[nodiscard]] const MatrixInfo& info() const { return view_.info; }
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] const LinearOptions& options() const { return options_; }
  /// The width of y.
  [[nodiscard]] std::int64_t out_features() const;

  /// How this product runs outside a pass. Only its sizes, strides and alignment matter. Where the pipeline is
  /// `full_decode`, an engine with a BF16 product of its own may `decode` and run that; for `Mode::exact` it must.
  [[nodiscard]] Schedule schedule(const Product& product) const;
  /// How a pass decodes it ahead, if the plan says so.
  [[nodiscard]] std::optional<Choice> ahead(std::int64_t tokens) const;

  /// More tokens may need less.
  [[nodiscard]] std::size_t workspace_bytes(const Product& product) const;
  /// What the product needs once a pass has decoded it ahead, or 0 if none would.
  [[nodiscard]] std::size_t workspace_bytes_ahead(const Product& product) const;

  /// `workspace` is aligned to 256 bytes; its contents do not matter.
  void multiply(const Product& product, std::span<std::byte> workspace, const Queue& queue) const;
  /// For an engine that ran its own product on the decoded weights: `Epilogue::swiglu` of that contiguous output, which
  /// is aligned to 4 bytes. Only on a GPU, since the CPU never decodes a matrix for a fast product.
  void apply_swiglu(const Bf16* ungated, Bf16* y, std::int64_t tokens, const Queue& queue) const;
  /// As the free functions of these names.
  void multiply_routed(const Routing& routing, const Product& product, const Queue& queue) const;
  void gather_rows(std::span<const std::int64_t> rows, Bf16* out, const Queue& queue) const;
  void decode(Bf16* weights, const Queue& queue) const;

 private:
  friend class Pass;
  Linear(const std::shared_ptr<const PackedMatrix>& owned, Device device, LinearOptions options);
  [[nodiscard]] Product completed(Product product) const;
  void require_device(const Queue& queue) const;

  PackedView view_;
  Device device_;
  LinearOptions options_;
  std::shared_ptr<const PackedMatrix> owned_;
};

/// Whether a CUDA graph that was captured on one matrix is right for the other, at the same address.
bool is_launched_alike(const MatrixInfo& captured, const MatrixInfo& matrix);

/// How to describe new weights that take the place of `held`: launched alike if they can be, and otherwise with room
/// for their own successors.
MatrixInfo successor(const MatrixInfo& held, MatrixInfo next);

/// One pass through a model at one token count, in which `DecodeAhead` serves the layers whose plan says so.
class Pass {
 public:
  /// The layers, as they are expected to be used.
  using Order = std::span<const Linear* const>;

  /// What the slots take. Layers that would need more than `room_bytes` are not decoded ahead.
  static std::size_t slot_bytes(Order order, std::int64_t tokens, std::size_t room_bytes = SIZE_MAX);

  /// `slots`, the layers' bytes and `side_stream` are as for `DecodeAhead`.
  Pass(Order order, std::int64_t tokens, std::span<std::byte> slots, const Queue& queue, void* side_stream,
       std::size_t room_bytes = SIZE_MAX);

  /// How this product is decoded ahead, or nothing if it runs as it would outside the pass.
  [[nodiscard]] std::optional<Choice> ahead(const Linear& linear, std::int64_t tokens) const;
  [[nodiscard]] std::size_t workspace_bytes(const Linear& linear, const Product& product) const;
  /// Any layer, order and token count is right; the expected ones are faster.
  void multiply(const Linear& linear, const Product& product, std::span<std::byte> workspace);
  /// For a layer whose pipeline `ahead` is `full_decode`: calls the engine's own product with the decoded weights.
  void use_decoded(const Linear& linear, const std::function<void(const Bf16* weights)>& product);

 private:
  std::vector<DecodeAhead::Item> items_;
  std::int64_t tokens_;
  Queue queue_;
  DecodeAhead ahead_;
};

}  // namespace welter
#pragma GCC visibility pop
