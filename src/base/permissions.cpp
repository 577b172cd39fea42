#include "base/permissions.hpp"

#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <algorithm>
#include <tuple>

#include "base/file.hpp"

namespace welter {
namespace {

constexpr const char* kAccessListName = "system.posix_acl_access";

std::string access_list_of(const fs::path& path) {
  std::string list(std::max<ssize_t>(getxattr(path.c_str(), kAccessListName, nullptr, 0), 0), '\0');
  if (!list.empty())
    list.resize(std::max<ssize_t>(getxattr(path.c_str(), kAccessListName, list.data(), list.size()), 0));
  return list;
}

}  // namespace

Permissions Permissions::for_copy_of(const fs::path& path) {
  struct stat status = {};
  if (stat(path.c_str(), &status) != 0) throw_system_error("examine", path);
  return {status.st_mode & 0777, Owner{status.st_uid, status.st_gid}, access_list_of(path)};
}

Permissions Permissions::for_replacing(const fs::path& path) {
  Permissions permissions = for_copy_of(path);
  permissions.is_replacement = true;
  return permissions;
}

Permissions Permissions::with_execution(bool is_executable) const {
  Permissions changed = *this;
  if (is_executable != ((mode & S_IXUSR) != 0)) changed.mode = (mode & 0666) | (is_executable ? (mode & 0444) >> 2 : 0);
  return changed;
}

void Permissions::apply(int descriptor) const {
  struct stat status = {};
  if (!owner || fstat(descriptor, &status) != 0) return;
  const unsigned created_mode = status.st_mode & 07777;
  unsigned final_mode = is_replacement ? mode : created_mode;

  // A copy keeps the group and the ACL that its folder gave it, unless they would decide who may read it.
  const unsigned for_everyone = mode >> 3 & mode & 7;
  const bool keeps_group = is_replacement || !access_list.empty() || (mode >> 3 & 4) != (mode & 4);
  bool has_group = status.st_gid == owner->group;
  if (keeps_group) {
    fremovexattr(descriptor, kAccessListName);
    has_group = has_group || fchown(descriptor, -1, owner->group) == 0;
  }
  if (!has_group) final_mode &= 07700 | for_everyone << 3 | for_everyone;
  if (!access_list.empty() &&
      !(has_group && fsetxattr(descriptor, kAccessListName, access_list.data(), access_list.size(), 0) == 0)) {
    final_mode &= 07700;
  }
  // File systems without modes refuse these two, and so does any where the user may not give files away.
  if (final_mode != created_mode || !access_list.empty()) std::ignore = fchmod(descriptor, final_mode);
  if (is_replacement && status.st_uid != owner->user) std::ignore = fchown(descriptor, owner->user, -1);
}

}  // namespace welter
