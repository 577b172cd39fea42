// Packing without writing anything.
#pragma once

#include "storage/format/index.hpp"
#include "welter/bundle.hpp"

namespace welter::storage {

/// The report that `pack` would give. `on_tensors` sees the index of each safetensors file.
Report rehearse_pack(const fs::path& source, const CallOptions& call, const Bases& bases,
                     const std::function<void(const std::string& path, Index index)>& on_tensors);

}  // namespace welter::storage
