// Decoding and writing one sheet of the KV cache, on a warp of a GPU or a thread of a CPU.
#pragma once

#include "kv/pool.hpp"

namespace welter::kv {

/// A `KvCache` that has been checked.
struct PagedCache {
  std::byte* memory;
  std::int64_t pages;
  int heads;
  HeadShape shape;
  int layer;
  OverflowPool pool;
  bool hides_losses;

  [[nodiscard]] WELTER_HOST_DEVICE int page_sheets() const { return heads * shape.sheets(); }
  [[nodiscard]] WELTER_HOST_DEVICE bool has(std::int64_t page) const { return page >= 0 && page < pages; }

  // A page's slices are numbered across all its heads, and so are its sheets.
  [[nodiscard]] WELTER_HOST_DEVICE int sheet_index(int slice, int kind) const {
    return slice * shape.slice_sheets() + kind;
  }
  [[nodiscard]] WELTER_HOST_DEVICE int slice_of(int index) const { return shape.is_latent() ? index / 3 : index / 2; }
  [[nodiscard]] WELTER_HOST_DEVICE int kind_of(int index) const { return index - sheet_index(slice_of(index), 0); }

  [[nodiscard]] WELTER_HOST_DEVICE Sheet<std::byte> sheet(std::int64_t page, int index) const {
    std::byte* slice = memory + (page * heads * shape.slices() + slice_of(index)) * shape.slice_bytes();
    return shape.sheet(slice, kind_of(index));
  }
  [[nodiscard]] WELTER_HOST_DEVICE OverflowPool::Owner owner(std::int64_t page, int index) const {
    return (static_cast<OverflowPool::Owner>(layer) << 40) + page * page_sheets() + index + 1;
  }

  /// Gives an entry back if it belongs to a sheet of this layer that no longer links to it. One thread calls it.
  WELTER_HOST_DEVICE void sweep(int link) const {
    const OverflowPool::Owner found = pool.owner_of(link);
    const OverflowPool::Owner number = found - owner(0, 0);  // Any other layer's is out of range.
    if (number >= static_cast<OverflowPool::Owner>(pages) * page_sheets()) return;
    const auto index = static_cast<int>(number % page_sheets());
    if (load<int>(sheet(static_cast<std::int64_t>(number / page_sheets()), index).link) != link)
      pool.give_back(link, found);
  }
};

inline constexpr int kMostCorrectionBytes = SheetShape::of(kMostSheetChannels).correction_bytes();

/// Writes 16 bytes a lane at a time. `source` gives each piece from its index.
template <class Source>
WELTER_HOST_DEVICE void fill_plane(std::byte* plane, int bytes, const Source& source) {
  for_lanes([&](int lane) {
    for (int first = 0; first < bytes / 16; first += kLanes) {
      const int piece = first + lane;
      if (first + kLanes <= bytes / 16 || piece < bytes / 16) store<Words<4>>(plane, piece, source(piece));
    }
  });
}

WELTER_HOST_DEVICE void clear_plane(std::byte* plane, int bytes) {
  fill_plane(plane, bytes, [](int /*piece*/) { return Words<4>{}; });
}

WELTER_HOST_DEVICE void copy_plane(const std::byte* from, std::byte* to, int bytes) {
  fill_plane(to, bytes, [&](int piece) { return load<Words<4>>(from, piece); });
}

/// A patch's correction, at its place in its octet's word.
WELTER_HOST_DEVICE Word patch_bits(Word patch) {
  return rotate_right(patch & 15, 32 - kFirstCorrectionBit - 4 * (patch >> 4 & 7));
}

WELTER_HOST_DEVICE void apply_patch(Word patch, SheetShape shape, std::byte* plane) {
  merge_bits(plane, lesser(static_cast<int>(patch >> 7), shape.octets() - 1), patch_bits(patch));
}

WELTER_HOST_DEVICE void scatter_patches(const std::byte* patches, SheetShape shape, std::byte* plane) {
  for_lanes([&](int lane) { apply_patch(lane < shape.patches() ? load<SheetPatch>(patches, lane) : 0, shape, plane); });
}

/// Writes a sheet's corrections over a plane of zeros, and returns its first lost token.
template <class Byte>
WELTER_HOST_DEVICE int expand_corrections(const Sheet<Byte>& sheet, const OverflowPool& pool, std::byte* plane) {
  const int link = load<int>(sheet.link);
  if (pool.has(link)) {
    copy_plane(pool.plane(link), plane, sheet.shape.correction_bytes());
  } else {
    scatter_patches(sheet.patches, sheet.shape, plane);
  }
  return pool.first_lost(link);
}

/// Gives `take` each token's octets. `plane` is scratch for the corrections.
template <class Take>
WELTER_HOST_DEVICE void decode_sheet(const PagedCache& cache, std::int64_t page, int index, std::byte* plane,
                                     const Take& take) {
  const Sheet sheet = cache.sheet(cache.has(page) ? page : 0, index);
  clear_plane(plane, sheet.shape.correction_bytes());
  sync_lanes();
  const int first_lost = cache.has(page) ? expand_corrections(sheet, cache.pool, plane) : 0;
  sync_lanes();
  for_lanes([&](int lane) {
    const Word lost = cache.hides_losses ? 0 : 0x7fc07fc0;
    for (int slab = 0; slab < sheet.shape.slabs() && lane % 8 < sheet.shape.slab_width(slab); ++slab) {
      for (int token = lane / 8; token < kPageTokens; token += kLanes / 8) {
        const Octet values = unpack_octet(load_octet(sheet, plane, sheet.shape.octet_index(token, slab, lane % 8)),
                                          spread(load<std::uint8_t>(sheet.bases, token)));
        take(token, 8 * slab + lane % 8, token < first_lost ? values : Octet{{lost, lost, lost, lost}});
      }
    }
  });
}

/// Adds tokens to a sheet, in order. A lane has one octet of a token.
class SheetWriter {
 public:
  /// Discards the tokens from `first` on. `sheet` is the one that `owner` names, or a copy of it.
  WELTER_HOST_DEVICE SheetWriter(const Sheet<std::byte>& sheet, const OverflowPool& pool, OverflowPool::Owner owner,
                                 int first)
      : shape_(sheet.shape), pool_(pool), sheet_(sheet), owner_(owner) {
    link_ = load<int>(sheet_.link);
    if (first == 0) in_one_lane([&] { pool_.give_back(link_, owner_); });
    if (first == 0 || (link_ < 0 && first <= pool_.first_lost(link_))) link_ = 0;
    if (link_ > 0 && pool_.owner_of(link_) != owner_) link_ = -1;
    patches_ = count_ones(lanes_where([&](int lane) {
      if (lane >= shape_.patches()) return false;
      const auto patch = load<SheetPatch>(sheet_.patches, lane);
      const bool is_kept = patch != 0 && shape_.token_of(patch >> 7) < first;
      if (!is_kept) store<SheetPatch>(sheet_.patches, lane, 0);
      return is_kept;
    }));
    sync_lanes();
  }

  /// Returns false if the token is lost.
  WELTER_HOST_DEVICE bool write(int token, PerLane<Octet>& octets) {
    if (link_ < 0) return false;
    const auto has_octet = [&](int lane) { return lane < shape_.token_octets(); };
    const int base = max_over_lanes([&](int lane) { return base_for(octets[lane]); });
    PerLane<Word> corrections{};
    const int misses = sum_over_lanes([&](int lane) {
      if (!has_octet(lane)) return 0;
      const PackedOctet packed = pack_octet(octets[lane], spread(base));
      store(sheet_.low, place(token, lane), packed.low);
      store(sheet_.codes, place(token, lane), packed.code);
      if (lane == 0) store(sheet_.bases, token, static_cast<std::uint8_t>(base));
      corrections[lane] = packed.corrections;
      const Word word = rotate_right(packed.corrections, kFirstCorrectionBit);
      return count_ones((word | word >> 1 | word >> 2 | word >> 3) & 0x11111111);
    });
    if (link_ == 0 && patches_ + misses > shape_.patches()) overflow(token);
    if (link_ > 0) {
      for_lanes([&](int lane) {
        if (has_octet(lane)) store(pool_.plane(link_), place(token, lane), corrections[lane]);
      });
    } else if (link_ == 0 && misses > 0) {
      add_patches(token, corrections);
    }
    return link_ >= 0;
  }

  WELTER_HOST_DEVICE void finish() const {
    in_one_lane([&] { store(sheet_.link, 0, link_); });
  }

 private:
  [[nodiscard]] WELTER_HOST_DEVICE int place(int token, int lane) const {
    return shape_.octet_index(token, lane / 8, lane % 8);
  }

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
      const auto value_of = [&](int lane) {
        return rotate_right(corrections[lane], kFirstCorrectionBit + 4 * nibble) & 15;
      };
      const Word lanes = lanes_where([&](int lane) { return value_of(lane) != 0; });
      for_lanes([&](int lane) {
        if (value_of(lane) == 0) return;
        store(sheet_.patches, patches_ + lanes_before(lanes, lane),
              make_patch(place(token, lane), nibble, value_of(lane)));
      });
      patches_ += count_ones(lanes);
    }
  }

  SheetShape shape_;
  OverflowPool pool_;
  Sheet<std::byte> sheet_;
  OverflowPool::Owner owner_;
  int link_;
  int patches_;
};

}  // namespace welter::kv
