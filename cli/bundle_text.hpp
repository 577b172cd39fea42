// Reports on bundles, for people to read.
#pragma once

#include <string>

#include "welter/bundle.hpp"

namespace welter::cli {

/// "269.1 MB" and the like.
std::string size_text(double bytes);

/// One line of sizes and time. Of a part of a bundle it gives no stored size, since that counts whole files.
std::string summary(const Report& report, bool is_part = false);

/// Tables of what `inspect` returned. Without `lists_every_tensor`, those whose names differ only in numbers share a
/// row.
std::string describe_inspection(const std::string& json, bool lists_every_tensor, bool has_values);

}  // namespace welter::cli
