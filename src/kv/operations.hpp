// Appending, reading, copying and releasing pages. An operation runs once for each of its `items` and each sheet of a
// page, in any order, on a warp of a GPU or a thread of a CPU. It is given scratch for one plane of corrections.
#pragma once

#include "kv/sheets.hpp"

namespace welter::kv {

/// The item of a page's first new token writes all of that page's new tokens, so that a sheet has one writer.
struct AppendOperation {
  PagedCache cache;
  std::int64_t items;
  const std::int64_t* slots;
  const Bf16* keys;
  const Bf16* values;
  std::int64_t key_stride;
  std::int64_t value_stride;
  std::uint8_t* lost;

  [[nodiscard]] WELTER_HOST_DEVICE bool continues_page(std::int64_t item) const {
    return item > 0 && item < items && slots[item] % kPageTokens > 0 && slots[item - 1] == slots[item] - 1;
  }

  [[nodiscard]] WELTER_HOST_DEVICE bool is_skipped(std::int64_t item) const {
    return slots[item] < 0 || (item > 0 && slots[item - 1] == slots[item]);
  }

  WELTER_HOST_DEVICE void operator()(std::int64_t item, int index, std::byte* /*plane*/) const {
    if (is_skipped(item)) return;
    const std::int64_t page = slots[item] / kPageTokens;
    if (!cache.has(page)) return report(item);
    if (continues_page(item)) return;
    PerLane<Octet> next = vector(item, index);
    const int count = 1 + lowest_one(lanes_where([&](int lane) { return !continues_page(item + 1 + lane); }));
    const int first = static_cast<int>(slots[item] % kPageTokens);
    SheetWriter writer(cache.sheet(page, index), cache.pool, cache.owner(page, index), first);
    WELTER_KEEP_LOOP
    for (int done = 0; done < count; ++done) {
      PerLane<Octet> octets = next;
      if (done + 1 < count) next = vector(item + done + 1, index);  // It arrives while this one is packed.
      if (!writer.write(first + done, octets)) report(item + done);
    }
    writer.finish();
  }

  /// One token's channels for a sheet, an octet to a lane.
  [[nodiscard]] WELTER_HOST_DEVICE PerLane<Octet> vector(std::int64_t item, int index) const {
    const int kind = cache.kind_of(index);
    const SheetShape shape = cache.shape.sheet_shape(kind);
    const Bf16* heads = cache.shape.holds_keys(kind) ? keys + item * key_stride : values + item * value_stride;
    const auto* channels =
        reinterpret_cast<const std::byte*>(heads + cache.shape.first_channel(cache.slice_of(index), kind));
    PerLane<Octet> octets{};
    for_lanes([&](int lane) {
      if (lane < shape.token_octets()) octets[lane] = load<Octet>(channels, lane);
    });
    return octets;
  }

  WELTER_HOST_DEVICE void report(std::int64_t item) const {
    if (lost != nullptr) lost[item] = 1;
  }
};

struct ReadOperation {
  PagedCache cache;
  std::int64_t items;
  const std::int32_t* pages;
  Bf16* keys;
  Bf16* values;

  WELTER_HOST_DEVICE void operator()(std::int64_t item, int index, std::byte* plane) const {
    const HeadShape shape = cache.shape;
    const int kind = cache.kind_of(index);
    const int token_channels = cache.heads * (shape.holds_keys(kind) ? shape.key_channels : shape.value_channels);
    Bf16* first = (shape.holds_keys(kind) ? keys : values) + item * kPageTokens * token_channels +
                  shape.first_channel(cache.slice_of(index), kind);
    decode_sheet(cache, pages[item], index, plane, [&](int token, int octet, const Octet& decoded) {
      store(reinterpret_cast<std::byte*>(first + token * token_channels), octet, decoded);
    });
  }
};

/// Without `from` it releases the pages, and what they held reads as lost.
struct CopyOperation {
  PagedCache cache;
  std::int64_t items;
  const std::int32_t* from;
  const std::int32_t* to;

  WELTER_HOST_DEVICE void operator()(std::int64_t item, int index, std::byte* /*plane*/) const {
    if (!cache.has(to[item])) return;
    const Sheet target = cache.sheet(to[item], index);
    const OverflowPool::Owner owner = cache.owner(to[item], index);
    in_one_lane([&] { cache.pool.give_back(load<int>(target.link), owner); });
    sync_lanes();
    const bool has_source = from != nullptr && cache.has(from[item]);
    const int link = has_source ? copy(cache.sheet(from[item], index), target, owner) : -1;
    in_one_lane([&] { store(target.link, 0, link); });
  }

  /// Returns the target's link.
  [[nodiscard]] WELTER_HOST_DEVICE int copy(const Sheet<std::byte>& source, const Sheet<std::byte>& target,
                                            OverflowPool::Owner owner) const {
    copy_plane(source.low, target.low, source.shape.plane_bytes());
    for_lanes([&](int lane) {
      if (lane < kPageTokens) target.bases[lane] = source.bases[lane];
      if (lane < source.shape.patches()) store(target.patches, lane, load<SheetPatch>(source.patches, lane));
    });
    const int link = load<int>(source.link);
    if (link <= 0) return link;
    const int taken = cache.pool.has(link) ? cache.pool.take(owner) : 0;
    if (taken == 0) return -1;
    copy_plane(cache.pool.plane(link), cache.pool.plane(taken), source.shape.correction_bytes());
    return taken;
  }
};

/// Thread `first` of `threads` does its part of `kv_sweep_pool`.
WELTER_HOST_DEVICE void sweep_pool(const PagedCache& cache, int first, int threads) {
  for (int entry = first; entry < cache.pool.entries; entry += threads) cache.sweep(entry + 1);
  const int spilled = cache.pool.spill_entries();
  for (int entry = first; entry < spilled; entry += threads) cache.sweep(OverflowPool::kSpillLinks + entry + 1);
}

}  // namespace welter::kv
