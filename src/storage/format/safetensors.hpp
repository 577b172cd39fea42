// The header of a safetensors file.
#pragma once

#include "base/file.hpp"
#include "welter/bundle.hpp"

namespace welter::storage {

/// The header's length, which comes before it.
inline constexpr std::uint64_t kLengthBytes = 8;

/// The one entry that packing adds to a header.
inline constexpr std::string_view kIndexTensorName = "__welter__";

// The dtypes of a packed file's first entry and of its blobs. A reader that does not know bundles rejects them, and
// prints the first that it meets.
inline constexpr std::string_view kIndexDtype =
    "This file was packed by Welter: restore it with `welter unpack`, or install Welter and use `welter run PROGRAM` "
    "or `import welter.torch`";
inline constexpr std::string_view kBlobDtype = "welter unpack";

/// Why a file is not safetensors, as a clause.
class NotSafetensors : public Error {
 public:
  using Error::Error;
};

struct HeaderTensor {
  std::string name;
  TensorType type;
  std::uint64_t begin = 0;  ///< In the data that follows the header.
  std::uint64_t end = 0;
};

struct Header {
  std::vector<HeaderTensor> tensors;  ///< In the order of their data, which they cover without gap or overlap.
  std::string metadata;               ///< `__metadata__` as compact JSON; empty if missing or null.
};

/// Everything before the data: the length and the JSON text. Throws `NotSafetensors`.
std::vector<std::byte> read_preamble(const Source& source);

/// Accepts what the safetensors library does, within limits.hpp. Throws `NotSafetensors`.
/// Without `data_bytes` it reads a packed file's stored header: the data may end anywhere, and blobs count as U8.
Header parse_header(Bytes preamble, std::optional<std::uint64_t> data_bytes);

/// Appends `"name":{...}` to JSON text.
void append_entry(const HeaderTensor& tensor, std::string& json);

}  // namespace welter::storage
