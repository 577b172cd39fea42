// A packed matrix that is ready to multiply. An engine holds one for each layer.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "welter/plan.hpp"

#pragma GCC visibility push(default)
namespace welter {

class TensorReader;

enum class Mode : std::int32_t {
  fast,            ///< Follow the plan, or else the built-in rule.
  exact,           ///< Follow the caller's `ExactSchedules`, or else decode for a BF16 product.
  batch_invariant  ///< A token's output does not depend on how many other tokens are in the product.
};

/// Chooses schedules on one device, from a plan or by the built-in rule. The rule takes longer than a launch, so the
/// scheduler remembers its answers for all its matrices. It is thread-safe.
class Scheduler {
 public:
  struct Route {
    Schedule alone;               ///< How the product runs outside a `Pass`.
    std::optional<Choice> ahead;  ///< How it runs in a `Pass`, if the plan decodes it ahead.
  };

  explicit Scheduler(Device device, Plan plan = {});
  ~Scheduler();

  [[nodiscard]] Device device() const;
  [[nodiscard]] Plan plan() const;
  /// Later products of every `Linear` with this scheduler follow `plan`. They may need another size of workspace.
  void follow(Plan plan);
  /// The schedule has `pdl` on where that applies, so no kernel may still be writing the matrix. For `Mode::exact`,
  /// `parts` is the entry of the `ExactSchedules`.
  [[nodiscard]] Route route(const MatrixInfo& matrix, std::int64_t tokens, Mode mode, int parts = 0) const;

 private:
  friend class Linear;
  struct State;
  std::unique_ptr<State> state_;
  std::atomic<std::uint64_t> revision_ = 0;  // Counts changes, so that a `Linear` knows when to ask again.
};

/// Records, for the matrices of one shape, into how many consecutive parts the caller's own BF16 product was seen to
/// cut each sum. That holds only for contiguous operands on 256-byte boundaries, since cuBLAS also chooses its
/// algorithm by strides and alignment. It is thread-safe.
class ExactSchedules {
 public:
  ExactSchedules();
  ~ExactSchedules();

  /// A `parts` of 0 records that the caller's product adds in some other way.
  void set(std::int64_t tokens, bool has_bias, int parts);
  [[nodiscard]] std::optional<int> find(std::int64_t tokens, bool has_bias) const;

 private:
  friend class Linear;
  struct State;
  std::unique_ptr<State> state_;
  std::atomic<std::uint64_t> revision_ = 0;  // Counts changes, so that a `Linear` knows when to ask again.
};

struct LinearOptions {
  Epilogue epilogue = Epilogue::none;
  Mode mode = Mode::fast;
  std::shared_ptr<const Scheduler> scheduler{};   ///< If it is null, the built-in rule chooses.
  std::shared_ptr<const ExactSchedules> exact{};  ///< If it is null, `Mode::exact` always decodes.
};

/// Several threads may use one `Linear` at once, and a copy refers to the same bytes. On a GPU its products never
/// allocate device memory or synchronise. Every function takes the epilogue from the `Linear`, not from the `Product`.
///
/// It keeps the schedule of its latest token count, so `workspace_bytes` and `multiply` resolve it once between them.
class Linear {
 public:
  /// Borrows bytes that `device` can read, that are written by now, and that outlive this object and its copies.
  Linear(const PackedView& matrix, Device device, LinearOptions options = {});
  /// Packs `weights` in memory of its own: in `layout`, or in `dense` if that is not `worth_packing`. Waits for the
  /// queue.
  Linear(const DenseView& weights, Layout layout, const Queue& queue, LinearOptions options = {});
  /// Does the same for a bundle's tensors. They lie one below the other, or for SwiGLU their rows alternate.
  Linear(const TensorReader& reader, std::span<const std::size_t> tensors, Layout layout, const Queue& queue,
         const LinearOptions& options = {});

  [[nodiscard]] const PackedView& view() const { return view_; }
  [[nodiscard]] const MatrixInfo& info() const { return view_.info; }
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] const LinearOptions& options() const { return options_; }
  /// The width of y.
  [[nodiscard]] std::int64_t out_features() const;

  /// How this product runs outside a pass. Only its sizes, strides and alignment matter. In `Mode::exact`, the pipeline
  /// `full_decode` means that no kernel adds in the caller's order: the caller must `decode` and run its own product.
  [[nodiscard]] Schedule schedule(const Product& product) const;
  /// How a pass decodes the matrix ahead for this many tokens, if the plan says that it does.
  [[nodiscard]] std::optional<Choice> ahead(std::int64_t tokens) const;

  /// Only the product's sizes, strides and alignment matter. More tokens may need less.
  [[nodiscard]] std::size_t workspace_bytes(const Product& product) const;
  /// The same for a contiguous x that is aligned to 16 bytes. In `Mode::exact` it is for a product without a bias.
  [[nodiscard]] std::size_t workspace_bytes(std::int64_t tokens) const {
    return workspace_bytes(Product{.tokens = tokens});
  }
  /// The workspace that the product needs once a pass has decoded it ahead, or 0 if no pass would.
  [[nodiscard]] std::size_t workspace_bytes_ahead(const Product& product) const;

  /// `workspace` is aligned to 256 bytes, and its contents do not matter.
  void multiply(const Product& product, std::span<std::byte> workspace, const Queue& queue) const;

  /// Multiplies a mixture of experts in one launch, which reads only the experts that have tokens. The matrix, and the
  /// bias, is a stack of `routing.token_ends.size()` experts of equal height, and y is as wide as one expert is high.
  /// Tokens past the last end are left unwritten. On a GPU every token of x must start on a 16-byte boundary.
  void multiply_routed(const Routing& routing, const Product& product, const Queue& queue) const;

  /// Looks up embeddings: row i of `out` becomes row `rows[i]` of the matrix. An index out of range throws on the CPU,
  /// and gives a row of NaN on a GPU.
  void gather_rows(std::span<const std::int64_t> rows, Bf16* out, const Queue& queue) const;

  /// Writes every weight back, bit for bit, as a contiguous row-major matrix.
  void decode(Bf16* weights, const Queue& queue) const;

 private:
  friend class Pass;
  struct Resolved;
  struct LastResolved;

  Linear(const std::shared_ptr<const PackedMatrix>& owned, Device device, LinearOptions options);
  [[nodiscard]] Resolved resolve(const Product& product) const;
  [[nodiscard]] Product completed(Product product) const;
  void require_device(const Queue& queue) const;

  PackedView view_;
  Device device_;
  LinearOptions options_;
  std::shared_ptr<const PackedMatrix> owned_;
  std::shared_ptr<LastResolved> last_;
};

/// Whether a CUDA graph that was captured on one matrix is also right for the other, if that lies at the same address.
bool is_launched_alike(const MatrixInfo& captured, const MatrixInfo& matrix);

/// Describes new weights that replace `held`, so that they are launched alike if that is possible. Otherwise the
/// description leaves room for later weights that are slightly larger.
MatrixInfo successor(const MatrixInfo& held, MatrixInfo next);

/// One pass through a model at one token count, which decodes ahead on a side stream for the layers whose plan says so.
/// It never allocates device memory or synchronises. A CUDA graph can capture it, from construction to destruction.
class Pass {
 public:
  /// The layers, in the order in which they are expected to be used.
  using Order = std::span<const Linear* const>;

  /// The size of the slots. Layers that would need more than `room_bytes` are not decoded ahead.
  static std::size_t slot_bytes(Order order, std::int64_t tokens, std::size_t room_bytes = SIZE_MAX);

  /// `slots` is aligned to 256 bytes, and `side_stream` is a second cudaStream_t of the queue's device. Both, and the
  /// layers' bytes, must outlive this object.
  Pass(Order order, std::int64_t tokens, std::span<std::byte> slots, const Queue& queue, void* side_stream,
       std::size_t room_bytes = SIZE_MAX);
  /// Makes the queue wait for the side stream. Later work in the queue may then reuse the slots.
  ~Pass();

  /// How this product is decoded ahead, or nothing if it runs as it would outside the pass.
  [[nodiscard]] std::optional<Choice> ahead(const Linear& linear, std::int64_t tokens) const;
  [[nodiscard]] std::size_t workspace_bytes(const Linear& linear, const Product& product) const;
  /// Any layer, order and token count gives the right result. The expected ones are faster.
  void multiply(const Linear& linear, const Product& product, std::span<std::byte> workspace);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace welter
#pragma GCC visibility pop
