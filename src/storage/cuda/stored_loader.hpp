// Bringing stored tensors to a GPU in their compressed form, and decoding them there.
#pragma once

#include <memory>

#include "storage/format/pieces.hpp"
#include "welter/device.hpp"

namespace welter::cuda {

/// Pieces go in batches. While threads read and check one into pinned memory, those before it are copied and decoded
/// on streams of their own. Its buffers grow with the tensors, to about 100 MiB on the host and 150 MiB on the GPU,
/// and to twice that for a delta.
class StoredLoader {
 public:
  virtual ~StoredLoader() = default;

  /// As `storage::decode_pieces`, after the queue's earlier work. Waits for its own. One call at a time.
  /// Chunks that the kernels decode are checked against their stored checksum only.
  virtual void load(std::span<const storage::Piece> pieces, std::span<std::byte> out, const Queue& queue,
                    Work& work) = 0;
};

/// Defined only in a build with CUDA.
std::unique_ptr<StoredLoader> make_stored_loader(Device device);

}  // namespace welter::cuda
