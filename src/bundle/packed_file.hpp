// Reading a packed file.
#pragma once

#include "bundle/blob.hpp"
#include "bundle/index.hpp"

namespace welter::bundle {

/// Whether either end of the file has a packed file's mark, so that one damaged end is not taken for another kind of
/// file.
bool looks_packed(const Source& source);

/// Appends the pieces that hold the bytes from `first` up to `end` of a segment, with `first` going to `output_offset`.
void list_pieces(const Source& source, const Index& index, const Segment& segment, std::uint64_t first,
                 std::uint64_t end, std::uint64_t output_offset, std::vector<Piece>& pieces);

/// Gives `sink` the original file. This checks every stored byte that `read_index` did not.
void restore_file(const Source& source, const Index& index, const Sink& sink, Work& work);

}  // namespace welter::bundle
