// Runs the steps of encoding, on whichever device holds the weights.
#include <fmt/core.h>

#include <algorithm>
#include <limits>
#include <vector>

#include "weights/matrix/backend.hpp"
#include "welter/matrix.hpp"

namespace welter {
namespace {

using namespace layout;

constexpr double kLeastGain = 0.03;

template <class T>
std::vector<T> download(const T* array, std::size_t count, const Queue& queue) {
  std::vector<T> copy(count);
  copy_bytes(std::as_bytes(std::span(array, count)), reinterpret_cast<std::byte*>(copy.data()), queue);
  synchronize(queue);
  return copy;
}

template <class T>
void upload(const std::vector<T>& array, std::byte* to, const Queue& queue) {
  copy_bytes(std::as_bytes(std::span(array)), to, queue);
}

/// Measures a matrix on construction, and can then write it.
class Encoding {
 public:
  Encoding(const DenseView& weights, Layout layout, const Queue& queue)
      : backend_(backend_for(queue.device)), queue_(queue) {
    if (std::min(weights.out_features, weights.in_features) < 1 ||
        std::max(weights.out_features, weights.in_features) > kMaxFeatures) {
      throw Error(fmt::format("cannot pack a {}x{} matrix: each side must be from 1 to {}", weights.out_features,
                              weights.in_features, kMaxFeatures));
    }
    info_ = {.layout = layout,
             .max_tile_bytes = tile_plane_bytes(layout),
             .out_features = weights.out_features,
             .in_features = weights.in_features};
    arrays_.layout = layout;
    arrays_.geometry = geometry_of(info_);
    arrays_.weights = weights.data;
    with_code(layout, [&]<class Code>(Code) {
      if constexpr (Code::kRanked) measure_tails(Code::kHasTable, kDirectoryBytes + Code::kTailHeaderBytes);
      if constexpr (HasTileHeaders<Code>) measure_tile_headers<Code>();
    });
    info_.packed_bytes = section_offsets(info_).tails + tail_bytes_;
  }

  [[nodiscard]] const MatrixInfo& info() const { return info_; }

  PackedView write(const Allocator& allocate) {
    std::byte* data = allocate(info_.packed_bytes);
    const SectionOffsets offsets = section_offsets(info_);
    arrays_.low = data;
    arrays_.codes = data + offsets.codes;
    arrays_.tails = data + offsets.tails;
    if (offsets.tail_offsets < info_.packed_bytes)
      backend_.zero({data + offsets.tail_offsets, data + info_.packed_bytes}, queue_);
    if (!tile_headers_.empty()) {
      arrays_.tile_headers = data + offsets.tile_headers;
      upload(tile_headers_, arrays_.tile_headers, queue_);
    } else if (tail_bytes_ > 0) {
      copy_bytes({arrays_.palettes, palette_bytes()}, data + offsets.palettes, queue_);
      upload(decode_table_, data + offsets.table, queue_);
      upload(tail_offsets_, data + offsets.tail_offsets, queue_);
      arrays_.tail_offsets = reinterpret_cast<const Word*>(data + offsets.tail_offsets);
    }
    backend_.write_strips(arrays_, queue_);
    synchronize(queue_);
    return {info_, data};
  }

 private:
  static constexpr std::size_t kCountBytes = kSymbols * sizeof(std::uint64_t);
  static constexpr std::size_t kCodebookBytes = kSymbols * sizeof(Codeword);

  [[nodiscard]] std::size_t palette_bytes() const { return arrays_.padded_rows() * sizeof(RowPalette); }

  void measure_tails(bool has_table, int header_bytes) {
    scratch_ =
        Buffer::scratch(kCountBytes + kCodebookBytes + palette_bytes() + arrays_.strips() * sizeof(StripSize), queue_);
    arrays_.palettes = scratch_.data() + kCountBytes + kCodebookBytes;
    arrays_.strip_sizes = reinterpret_cast<StripSize*>(arrays_.palettes + palette_bytes());
    backend_.choose_palettes(arrays_, queue_);
    if (has_table) choose_code();
    backend_.measure_strips(arrays_, queue_);
    place_tails(download(arrays_.strip_sizes, arrays_.strips(), queue_), header_bytes);
  }

  void choose_code() {
    backend_.zero(scratch_.span().first(kCountBytes), queue_);
    backend_.count_symbols(arrays_, scratch_.as<std::uint64_t>(), queue_);
    Codebook codebook = build_codebook(download(scratch_.as<std::uint64_t>(), kSymbols, queue_));
    upload(codebook.codewords, scratch_.data() + kCountBytes, queue_);
    arrays_.codebook = reinterpret_cast<const Codeword*>(scratch_.data() + kCountBytes);
    decode_table_ = std::move(codebook.decode_table);
    info_.table_bytes = std::ssize(decode_table_) * std::int64_t{sizeof(Word)};
  }

  void place_tails(std::span<const StripSize> strips, int header_bytes) {
    std::int64_t units = 0;
    int max_tail_bytes = 0;
    tail_offsets_ = {0};
    for (; !strips.empty(); strips = strips.subspan(kStrips)) {
      int bytes = header_bytes;
      bool verbatim = false;
      for (const StripSize& strip : strips.first(kStrips)) {
        bytes += 4 * strip.tail_words;
        info_.patches += strip.patches;
        verbatim |= strip.verbatim != 0;
      }
      bytes = round_up(bytes, kTailUnitBytes);
      info_.verbatim_tiles += verbatim ? 1 : 0;
      max_tail_bytes = std::max(max_tail_bytes, bytes);
      units += bytes / kTailUnitBytes;
      tail_offsets_.push_back(static_cast<Word>(units));
    }
    info_.max_tile_bytes += max_tail_bytes;
    set_tail_bytes(units * kTailUnitBytes + kTailSlackBytes);
  }

  template <HasTileHeaders Code>
  void measure_tile_headers() {
    using TileHeader = typename Code::TileHeader;
    scratch_ = Buffer::scratch(TileHeader::section_bytes(arrays_.geometry), queue_);
    arrays_.tile_headers = scratch_.data();
    backend_.measure_strips(arrays_, queue_);
    auto headers = download(scratch_.as<TileHeader>(), scratch_.size() / sizeof(TileHeader), queue_);
    set_tail_bytes(Code::place_tails(headers, arrays_.geometry, info_));
    const auto bytes = std::as_bytes(std::span(headers));
    tile_headers_.assign(bytes.begin(), bytes.end());
  }

  void set_tail_bytes(std::int64_t bytes) {
    if (bytes / kTailUnitBytes > std::numeric_limits<Word>::max()) {
      throw Error("the matrix is too large to pack: split it by rows");
    }
    tail_bytes_ = bytes;
  }

  const Backend& backend_;
  Queue queue_;
  MatrixInfo info_;
  EncodeArrays arrays_;
  Buffer scratch_;
  std::vector<Word> decode_table_;
  std::vector<Word> tail_offsets_;
  std::vector<std::byte> tile_headers_;
  std::int64_t tail_bytes_ = 0;
};

}  // namespace

MatrixInfo measure(const DenseView& weights, Layout layout, const Queue& queue) {
  return Encoding(weights, layout, queue).info();
}

bool worth_packing(const MatrixInfo& info) { return info.bits_per_weight() <= (1 - kLeastGain) * 8 * sizeof(Bf16); }

PackedView encode(const DenseView& weights, Layout layout, LayoutPolicy policy, const Allocator& allocate,
                  const Queue& queue) {
  Encoding encoding(weights, layout, queue);
  if (policy == LayoutPolicy::forced || worth_packing(encoding.info())) return encoding.write(allocate);
  return Encoding(weights, Layout::dense, queue).write(allocate);
}

}  // namespace welter
