// Listing a model's files.
#pragma once

#include "bundle/manifest.hpp"

namespace welter::bundle {

/// Follows links, and throws if there is nothing at the path.
bool is_folder(const fs::path& path);

bool is_bundle_folder(const fs::path& path);

/// Every file and folder under `folder`, as `copied` or `folder` entries with their original sizes. Follows links, as
/// the Hugging Face cache needs, and throws on one that dangles or loops.
Manifest list_folder(const fs::path& folder);

}  // namespace welter::bundle
