// What is done to the KV cache a sheet at a time, by a warp of a GPU or a thread of a CPU.
#pragma once

#include "kv/pool.hpp"

namespace welter::kv {

/// A `KvCache` that has been checked.
struct PagedCache {
  std::byte* memory;
  std::int64_t pages;
  int heads;
  PageShape shape;
  int layer;
  OverflowPool pool;
  bool hides_losses;

  [[nodiscard]] WELTER_HOST_DEVICE int page_sheets() const { return 2 * heads; }
  [[nodiscard]] WELTER_HOST_DEVICE bool has(std::int64_t page) const { return page >= 0 && page < pages; }
  [[nodiscard]] WELTER_HOST_DEVICE std::byte* head(std::int64_t page, int index) const {
    return memory + (page * heads + index) * shape.head_bytes();
  }
  /// `index` is 2 x head + kind.
  [[nodiscard]] WELTER_HOST_DEVICE Sheet<std::byte> sheet(std::int64_t page, int index) const {
    return shape.sheet(head(page, index / 2), index % 2);
  }
  [[nodiscard]] WELTER_HOST_DEVICE OverflowPool::Owner owner(std::int64_t page, int index) const {
    return (static_cast<OverflowPool::Owner>(layer) << 40) + page * page_sheets() + index + 1;
  }
};

inline constexpr int kMostCorrectionBytes = PageShape{256}.correction_bytes();

/// Planes are whole rounds of 16 bytes a lane.
template <class Source>
WELTER_HOST_DEVICE void fill_plane(std::byte* plane, int bytes, const Source& source) {
  for_lanes([&](int lane) {
    for (int round = 0; round < bytes / 16; round += kLanes) store<Words<4>>(plane, round + lane, source(round + lane));
  });
}

WELTER_HOST_DEVICE void clear_plane(std::byte* plane, int bytes) {
  fill_plane(plane, bytes, [](int /*piece*/) { return Words<4>{}; });
}

WELTER_HOST_DEVICE void copy_plane(const std::byte* from, std::byte* to, int bytes) {
  fill_plane(to, bytes, [&](int piece) { return load<Words<4>>(from, piece); });
}

WELTER_HOST_DEVICE void scatter_patches(const std::byte* patches, PageShape shape, std::byte* plane) {
  for_lanes([&](int lane) {
    const Word patch = lane < shape.patches() ? load<SheetPatch>(patches, lane) : 0;
    merge_bits(plane, static_cast<int>(patch >> 7) & (shape.octets() - 1), (patch & 15) << 4 * (patch >> 4 & 7));
  });
}

/// Writes a sheet's corrections over a plane of zeros, and returns its first lost token.
template <class Byte>
WELTER_HOST_DEVICE int expand_corrections(const Sheet<Byte>& sheet, PageShape shape, const OverflowPool& pool,
                                          std::byte* plane) {
  const int link = load<int>(sheet.link);
  if (link > 0 && link <= pool.entries) {
    copy_plane(pool.plane(link), plane, shape.correction_bytes());
  } else {
    scatter_patches(sheet.patches, shape, plane);
  }
  return pool.first_lost(link);
}

/// Gives `take` each token's octets. `plane` is scratch for the corrections.
template <class Take>
WELTER_HOST_DEVICE void decode_sheet(const PagedCache& cache, std::int64_t page, int index, std::byte* plane,
                                     const Take& take) {
  const Sheet sheet = cache.sheet(cache.has(page) ? page : 0, index);
  clear_plane(plane, cache.shape.correction_bytes());
  sync_lanes();
  const int first_lost = cache.has(page) ? expand_corrections(sheet, cache.shape, cache.pool, plane) : 0;
  sync_lanes();
  for_lanes([&](int lane) {
    const Word lost = cache.hides_losses ? 0 : 0x7fc07fc0;
    for (int slab = 0; slab < cache.shape.head_size / kSlabChannels; ++slab) {
      const int octet = 8 * slab + lane % 8;
      for (int token = lane / 8; token < kPageTokens; token += kLanes / 8) {
        const Octet values = unpack_octet(load_octet(sheet, plane, octet_index(token, octet)),
                                          palette_from(load<std::uint8_t>(sheet.bases, token)));
        take(token, octet, token < first_lost ? values : Octet{{lost, lost, lost, lost}});
      }
    }
  });
}

/// Adds tokens to a sheet, in order. A lane has one octet of a token.
class SheetWriter {
 public:
  /// Discards the tokens from `first` on.
  WELTER_HOST_DEVICE SheetWriter(const PagedCache& cache, std::int64_t page, int index, int first)
      : shape_(cache.shape), pool_(cache.pool), sheet_(cache.sheet(page, index)), owner_(cache.owner(page, index)) {
    link_ = load<int>(sheet_.link);
    if (first == 0) pool_.give_back(link_, owner_);
    if (first == 0 || (link_ < 0 && first <= pool_.first_lost(link_))) link_ = 0;
    if (link_ > 0 && !pool_.is_held(link_, owner_)) link_ = -1;
    patches_ = count_ones(lanes_where([&](int lane) {
      if (lane >= shape_.patches()) return false;
      const auto patch = load<SheetPatch>(sheet_.patches, lane);
      const bool is_kept = patch != 0 && token_of_octet(patch >> 7) < first;
      if (!is_kept) store<SheetPatch>(sheet_.patches, lane, 0);
      return is_kept;
    }));
    sync_lanes();
  }

  /// False if the token is lost.
  WELTER_HOST_DEVICE bool write(int token, PerLane<Octet>& octets) {
    if (link_ < 0) return false;
    const auto has_octet = [&](int lane) { return lane < shape_.token_octets(); };
    const int base = max_over_lanes([&](int lane) { return base_for(octets[lane]); });
    PerLane<Word> corrections{};
    const int misses = sum_over_lanes([&](int lane) {
      if (!has_octet(lane)) return 0;
      const PackedOctet packed = pack_octet(octets[lane], base);
      store(sheet_.low, octet_index(token, lane), packed.low);
      store(sheet_.codes, octet_index(token, lane), packed.code);
      if (lane == 0) store(sheet_.bases, token, static_cast<std::uint8_t>(base));
      const Word word = corrections[lane] = packed.corrections;
      return count_ones((word | word >> 1 | word >> 2 | word >> 3) & 0x11111111);
    });
    if (link_ == 0 && patches_ + misses > shape_.patches()) overflow(token);
    if (link_ > 0) {
      for_lanes([&](int lane) {
        if (has_octet(lane)) store(pool_.plane(link_), octet_index(token, lane), corrections[lane]);
      });
    } else if (link_ == 0 && misses > 0) {
      add_patches(token, corrections);
    }
    return link_ >= 0;
  }

  WELTER_HOST_DEVICE void finish() const {
    for_lanes([&](int lane) {
      if (lane == 0) store(sheet_.link, 0, link_);
    });
  }

 private:
  WELTER_HOST_DEVICE void overflow(int token) {
    link_ = pool_.take(owner_);
    if (link_ == 0) {
      link_ = -token - 1;
      return;
    }
    clear_plane(pool_.plane(link_), shape_.correction_bytes());
    sync_lanes();
    scatter_patches(sheet_.patches, shape_, pool_.plane(link_));
    sync_lanes();
  }

  WELTER_HOST_DEVICE void add_patches(int token, PerLane<Word>& corrections) {
    WELTER_KEEP_LOOP
    for (int nibble = 0; nibble < 8; ++nibble) {
      const auto value_of = [&](int lane) { return corrections[lane] >> 4 * nibble & 15; };
      const Word lanes = lanes_where([&](int lane) { return value_of(lane) != 0; });
      for_lanes([&](int lane) {
        if (value_of(lane) == 0) return;
        store(sheet_.patches, patches_ + lanes_before(lanes, lane),
              make_patch(octet_index(token, lane), nibble, value_of(lane)));
      });
      patches_ += count_ones(lanes);
    }
  }

  PageShape shape_;
  OverflowPool pool_;
  Sheet<std::byte> sheet_;
  OverflowPool::Owner owner_;
  int link_;
  int patches_;
};

// A job runs once for each of its `items` and each sheet of a page, in any order, with scratch for a plane.

/// The first of a page's new tokens writes them all, so that a sheet has one writer.
struct AppendJob {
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
    SheetWriter writer(cache, page, index, first);
    WELTER_KEEP_LOOP
    for (int done = 0; done < count; ++done) {
      PerLane<Octet> octets = next;
      if (done + 1 < count) next = vector(item + done + 1, index);  // It arrives while this one is packed.
      if (!writer.write(first + done, octets)) report(item + done);
    }
    writer.finish();
  }

  [[nodiscard]] WELTER_HOST_DEVICE PerLane<Octet> vector(std::int64_t item, int index) const {
    const Bf16* heads = index % 2 == 0 ? keys + item * key_stride : values + item * value_stride;
    const auto* channels = reinterpret_cast<const std::byte*>(heads + index / 2 * cache.shape.head_size);
    PerLane<Octet> octets{};
    for_lanes([&](int lane) {
      if (lane < cache.shape.token_octets()) octets[lane] = load<Octet>(channels, lane);
    });
    return octets;
  }

  WELTER_HOST_DEVICE void report(std::int64_t item) const {
    if (lost != nullptr) lost[item] = 1;
  }
};

struct ReadJob {
  PagedCache cache;
  std::int64_t items;
  const std::int32_t* pages;
  Bf16* keys;
  Bf16* values;

  WELTER_HOST_DEVICE void operator()(std::int64_t item, int index, std::byte* plane) const {
    decode_sheet(cache, pages[item], index, plane, [&](int token, int octet, const Octet& decoded) {
      const std::int64_t vector = (item * kPageTokens + token) * cache.heads + index / 2;
      Bf16* to = (index % 2 == 0 ? keys : values) + vector * cache.shape.head_size;
      store(reinterpret_cast<std::byte*>(to), octet, decoded);
    });
  }
};

/// Without `from` it releases the pages, and what they held reads as lost.
struct CopyJob {
  PagedCache cache;
  std::int64_t items;
  const std::int32_t* from;
  const std::int32_t* to;

  WELTER_HOST_DEVICE void operator()(std::int64_t item, int index, std::byte* /*plane*/) const {
    if (!cache.has(to[item])) return;
    const Sheet target = cache.sheet(to[item], index);
    const OverflowPool::Owner owner = cache.owner(to[item], index);
    cache.pool.give_back(load<int>(target.link), owner);
    sync_lanes();
    const bool has_source = from != nullptr && cache.has(from[item]);
    const int link = has_source ? copy(cache.sheet(from[item], index), target, owner) : -1;
    for_lanes([&](int lane) {
      if (lane == 0) store(target.link, 0, link);
    });
  }

  /// Returns the target's link.
  [[nodiscard]] WELTER_HOST_DEVICE int copy(const Sheet<std::byte>& source, const Sheet<std::byte>& target,
                                            OverflowPool::Owner owner) const {
    copy_plane(source.low, target.low, 12 * cache.shape.octets());
    for_lanes([&](int lane) {
      if (lane < kPageTokens) target.bases[lane] = source.bases[lane];
      if (lane < cache.shape.patches()) store(target.patches, lane, load<SheetPatch>(source.patches, lane));
    });
    const int link = load<int>(source.link);
    if (link <= 0) return link;
    const int taken = link <= cache.pool.entries ? cache.pool.take(owner) : 0;
    if (taken == 0) return -1;
    copy_plane(cache.pool.plane(link), cache.pool.plane(taken), cache.shape.correction_bytes());
    return taken;
  }
};

}  // namespace welter::kv
