// Giving a new file the permissions of the file that it was made from, so that nobody gains access to its contents.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace welter {

struct Permissions {
  struct Owner {
    unsigned user = 0;
    unsigned group = 0;
  };

  unsigned mode = 0666;
  std::optional<Owner> owner{};  ///< None if there is no original, and the umask alone decides.
  std::string access_list{};     ///< The original's POSIX ACL, as the system stores it; or empty.
  bool is_replacement = false;

  /// For a copy of a file or folder. The umask applies too, as it does for `cp`. Follows links.
  static Permissions for_copy_of(const std::filesystem::path& path);
  /// For a file that takes another's place: the same mode and, as far as the system lets us, the same owner.
  static Permissions for_replacing(const std::filesystem::path& path);

  /// The same, for a copy that has lost or gained its executable bit: all who may read it may run it, or nobody.
  [[nodiscard]] Permissions with_execution(bool is_executable) const;

  /// What to create the file with. A replacement is private until `apply`.
  [[nodiscard]] unsigned creation_mode() const { return is_replacement ? mode & 0700 : mode; }
  /// Sets the rest on an open file. Where the system refuses a part, the file gets fewer permissions and never more.
  void apply(int descriptor) const;
};

}  // namespace welter
