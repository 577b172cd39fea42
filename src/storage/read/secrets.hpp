// Recognising files that hold passwords and keys, which must not travel with a model.
#pragma once

#include "base/file.hpp"

namespace welter::storage {

/// Whether the last part of the path is a usual name for such a file or folder.
bool is_named_as_secret(const fs::path& path);

/// Whether it is a small file with a private key in PEM form, as SSH keys and service accounts are under any name.
bool holds_private_key(const fs::path& file);

}  // namespace welter::storage
