// Taking the pool's entries along when an engine moves pages by copying their bytes. See operations.hpp.
#pragma once

#include "kv/sheets.hpp"

namespace welter::kv {

/// Has just one of `found`, `saved` and `restored`. Each of the last two is an array of planes of corrections.
struct OverflowOperation {
  PagedCache cache;
  std::int64_t items;
  const std::int32_t* pages;
  std::uint8_t* found = nullptr;
  const std::int32_t* places = nullptr;
  std::byte* saved = nullptr;
  const std::byte* restored = nullptr;

  WELTER_HOST_DEVICE void operator()(std::int64_t item, int index, std::byte* /*plane*/) const {
    const std::int64_t number = item * cache.page_sheets() + index;
    if (found != nullptr) {
      in_one_lane([&] { found[number] = own_link(pages[item], index) != 0 ? 1 : 0; });
      return;
    }
    if (places[number] < 0 || !cache.has(pages[item])) return;
    const std::int64_t offset_bytes = std::int64_t{places[number]} * plane_bytes();
    if (restored != nullptr) return restore(pages[item], index, restored + offset_bytes);
    const int link = by_one_lane([&] { return own_link(pages[item], index); });
    if (link != 0) copy_plane(cache.pool.plane(link), saved + offset_bytes, plane_bytes());
  }

  [[nodiscard]] WELTER_HOST_DEVICE int plane_bytes() const {
    return cache.pool.entry_bytes - OverflowPool::kHeaderBytes;
  }

  /// 0 unless the sheet owns an entry. A page that was never written may link to anything.
  [[nodiscard]] WELTER_HOST_DEVICE int own_link(std::int64_t page, int index) const {
    if (!cache.has(page)) return 0;
    const int link = load<int>(cache.sheet(page, index).link);
    return cache.pool.owner_of(link) == cache.owner(page, index) ? link : 0;
  }

  WELTER_HOST_DEVICE void restore(std::int64_t page, int index, const std::byte* corrections) const {
    // A page that returns to its old place may still own the entry that it links to.
    int link = by_one_lane([&] { return own_link(page, index); });
    if (link == 0) link = cache.pool.take(cache.owner(page, index));
    if (link != 0) copy_plane(corrections, cache.pool.plane(link), plane_bytes());
    in_one_lane([&] { store(cache.sheet(page, index).link, 0, link != 0 ? link : -1); });
  }
};

}  // namespace welter::kv
