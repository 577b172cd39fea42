#include "weights/stored/stored_values.hpp"

#include <fmt/core.h>

#include <atomic>
#include <limits>
#include <numeric>
#include <utility>
#include <vector>

#include "base/gpu.hpp"
#include "base/prefix_code.hpp"
#include "base/work.hpp"
#include "weights/stored/chunk_decoder.hpp"
#include "weights/stored/kernels.hpp"

namespace welter {
namespace {

using namespace stored;

/// A plane is coded only if that saves this share of it, since a raw one is much quicker to decode.
constexpr double kLeastGain = 0.02;
/// A table is a whole number of pieces.
constexpr int kMinTableBits = 3;

struct PlaneCode {
  std::array<Codeword, kSymbols> codewords{};
  std::vector<Entry> table;  ///< It is empty for a raw plane.
};

/// The code that makes a plane with these counts of each symbol smallest, its table included.
PlaneCode choose_code(std::span<const std::uint64_t> symbol_counts) {
  std::vector<int> symbols;
  for (int symbol = 0; symbol < kSymbols; ++symbol) {
    if (symbol_counts[symbol] != 0) symbols.push_back(symbol);
  }
  std::ranges::stable_sort(symbols, {}, [&](int symbol) { return symbol_counts[symbol]; });
  std::vector<std::uint64_t> counts(symbols.size());
  std::ranges::transform(symbols, counts.begin(), [&](int symbol) { return symbol_counts[symbol]; });

  double least_bits = (1 - kLeastGain) * 8 * static_cast<double>(std::reduce(counts.begin(), counts.end()));
  std::vector<int> lengths;
  PlaneCode code;
  for (int limit = std::max<int>(kMinTableBits, std::bit_width(counts.size() - 1)); limit <= kMaxCodeBits; ++limit) {
    std::vector<int> limited = counts.size() == 1 ? std::vector{0} : limited_code_lengths(counts, limit);
    const double bits =
        std::inner_product(counts.begin(), counts.end(), limited.begin(), 8.0 * sizeof(Entry) * (1 << limit));
    if (bits >= least_bits) continue;
    least_bits = bits;
    lengths = std::move(limited);
    code.table.resize(std::size_t{1} << limit);
  }
  const std::vector<std::uint32_t> bits = canonical_codewords(lengths);
  for (std::size_t index = 0; index < lengths.size(); ++index) {
    code.codewords[symbols[index]] = {static_cast<std::uint16_t>(bits[index]),
                                      static_cast<std::uint16_t>(lengths[index])};
    for (std::size_t entry = bits[index]; entry < code.table.size(); entry += std::size_t{1} << lengths[index]) {
      code.table[entry] = static_cast<Entry>(symbols[index] << 8 | lengths[index]);
    }
  }
  return code;
}

/// Spreads the chunks over the CPU's threads, as calls of `task(first, end)`.
template <class Task>
void for_chunk_ranges(const StoredInfo& info, const Queue& queue, const Task& task) {
  constexpr std::int64_t kTaskChunks = 16;
  Work({.threads = queue.threads}).for_each(ceil_div(chunk_count(info), kTaskChunks), [&](std::size_t at) {
    const std::int64_t first = static_cast<std::int64_t>(at) * kTaskChunks;
    task(first, std::min(first + kTaskChunks, chunk_count(info)));
  });
}

template <int Planes>
void encode_on_cpu(Step step, const Encoding& encoding, std::int64_t first, std::int64_t end) {
  std::array<Word, std::size_t{Planes} * kSymbols> counts{};
  for (std::int64_t index = first; index < end; ++index) {
    const ChunkEncoder<Planes> chunk(encoding, index);
    if (step == Step::count)
      for_lanes([&](int lane) { chunk.for_symbols(lane, [&](int symbol) { ++counts[symbol]; }); });
    if (step == Step::measure) chunk.measure();
    if (step == Step::write) chunk.write();
  }
  for (std::size_t symbol = 0; symbol < counts.size(); ++symbol) {
    if (counts[symbol] != 0) std::atomic_ref(encoding.counts[symbol]) += counts[symbol];
  }
}

/// It takes a copy of `values`, so that the compiler can see that no output overwrites it.
template <int Planes>
void decode_on_cpu(StoredView values, std::byte* out, std::int64_t first, std::int64_t end) {
  for (std::int64_t index = first; index < end; ++index) {
    decode_chunk<Planes>(values.info, values.data, index, values.data + chunk_offset(values, index), out);
  }
}

void run(Step step, const Encoding& encoding, const Queue& queue) {
  if (queue.device.is_cuda()) {
    if constexpr (cuda::kBuilt) encode_on_gpu(step, encoding, queue);
    return;
  }
  with_planes(encoding.info, [&]<int Planes> {
    for_chunk_ranges(encoding.info, queue,
                     [&](auto first, auto end) { encode_on_cpu<Planes>(step, encoding, first, end); });
  });
}

template <class T>
void upload(const std::vector<T>& array, void* to, const Queue& queue) {
  if (!array.empty()) copy_bytes(std::as_bytes(std::span(array)), static_cast<std::byte*>(to), queue);
}

template <class T>
void download(const T* from, std::span<T> to, const Queue& queue) {
  copy_bytes(std::as_bytes(std::span(from, to.size())), reinterpret_cast<std::byte*>(to.data()), queue);
  synchronize(queue);
}

}  // namespace

StoredView encode_stored(std::span<const std::byte> original, int value_bytes,
                         const std::function<std::byte*(std::size_t)>& allocate, const Queue& queue) {
  if ((value_bytes != 1 && value_bytes != 2 && value_bytes != 4) || original.empty() ||
      original.size() % value_bytes != 0) {
    throw Error(
        fmt::format("the stored layout takes one or more values of 1, 2 or 4 bytes, not {} bytes in values of {}",
                    original.size(), value_bytes));
  }
  if (reinterpret_cast<std::uintptr_t>(original.data()) % kPieceBytes != 0) {
    throw Error(fmt::format("the values to pack must be aligned to {} bytes", kPieceBytes));
  }
  require_supported(queue.device);
  Encoding encoding{{value_bytes, std::ssize(original)}, original.data()};
  StoredInfo& info = encoding.info;
  const std::size_t symbols = std::size_t{kSymbols} * value_bytes;
  const std::size_t chunks = chunk_count(info);
  const Buffer scratch =
      Buffer::scratch(symbols * (sizeof(std::uint64_t) + sizeof(Codeword)) + chunks * sizeof(Word), queue);
  encoding.counts = scratch.as<std::uint64_t>();
  auto* codebook = reinterpret_cast<Codeword*>(encoding.counts + symbols);
  encoding.codewords = codebook;
  encoding.chunk_pieces = reinterpret_cast<Word*>(codebook + symbols);

  std::vector<std::uint64_t> counts(symbols);
  upload(counts, encoding.counts, queue);
  run(Step::count, encoding, queue);
  download(encoding.counts, std::span(counts), queue);
  std::vector<Codeword> codewords;
  std::vector<Entry> tables;
  for (std::size_t plane = 0; plane < symbols / kSymbols; ++plane) {
    const PlaneCode code = choose_code(std::span(counts).subspan(plane * kSymbols, kSymbols));
    codewords.insert(codewords.end(), code.codewords.begin(), code.codewords.end());
    tables.insert(tables.end(), code.table.begin(), code.table.end());
    info.table_bytes[plane] = static_cast<int>(std::span(code.table).size_bytes());
  }
  upload(codewords, codebook, queue);

  run(Step::measure, encoding, queue);
  std::vector<Word> offsets(round_up(chunks + 1, kPieceBytes / sizeof(Word)));
  download(encoding.chunk_pieces, std::span(offsets).first(chunks), queue);
  info.max_chunk_bytes = kPieceBytes * static_cast<int>(std::ranges::max(offsets));
  std::uint64_t end = (all_table_bytes(info) + std::span(offsets).size_bytes()) / kPieceBytes;
  for (Word& offset : offsets) end += std::exchange(offset, static_cast<Word>(end));
  if (end > std::numeric_limits<Word>::max()) throw Error("the tensor is too large to pack: split it");
  info.packed_bytes = static_cast<std::int64_t>(end * kPieceBytes + kSlackBytes);

  encoding.packed = allocate(info.packed_bytes);
  const std::vector<std::byte> slack(kSlackBytes);
  upload(tables, encoding.packed, queue);
  upload(offsets, encoding.packed + all_table_bytes(info), queue);
  upload(slack, encoding.packed + end * kPieceBytes, queue);
  run(Step::write, encoding, queue);
  synchronize(queue);
  return {info, encoding.packed};
}

void decode_stored(const StoredView& values, std::byte* out, const Queue& queue) {
  if (queue.device.is_cuda()) {
    require_supported(queue.device);
    if constexpr (cuda::kBuilt) decode_on_gpu(values, out, queue);
    return;
  }
  with_planes(values.info, [&]<int Planes> {
    for_chunk_ranges(values.info, queue, [&](auto first, auto end) { decode_on_cpu<Planes>(values, out, first, end); });
  });
}

}  // namespace welter
