// Telling a model's weights from its other files by their names, and noticing when some are missing.
#pragma once

#include "storage/format/manifest.hpp"

namespace welter::storage {

bool is_named_safetensors(const fs::path& path);
/// Whether it has the extension of any format of weights.
bool is_named_as_weights(const fs::path& path);
bool is_named_config(const fs::path& path);
bool is_named_shard_index(const fs::path& path);

/// A sentence for each shard that a folder's numbering or shard indexes call for, and that is not among `entries`.
/// Only shards whose names end in `ending` count.
std::vector<std::string> missing_shards(const fs::path& folder, const Entries& entries, std::string_view ending = "");

}  // namespace welter::storage
