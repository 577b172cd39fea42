// Telling bundles from other paths, and finding where a delta looks for its base.
#pragma once

#include <filesystem>
#include <vector>

#pragma GCC visibility push(default)
namespace welter {

/// Whether a path is a packed file, a bundle's folder, or a folder with packed files inside one; sound or not.
bool is_bundle(const std::filesystem::path& path);

/// Whether a path is a packed file, told from a few bytes. It is false for any other path, and never throws.
bool is_packed_file(const std::filesystem::path& path);

/// Where a delta, or one file in it, looks for its base. For a base from the Hub, that is its place in the Hub's cache
/// on this machine. Empty for anything but a delta.
std::vector<std::filesystem::path> base_places(const std::filesystem::path& bundle);

}  // namespace welter
#pragma GCC visibility pop
