#include "storage/read/secrets.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <array>

namespace welter::storage {

bool is_named_as_secret(const fs::path& path) {
  constexpr std::array kGlobs = {
      // Settings that hold passwords and tokens.
      "*.env", ".env.*", ".env[-_]*", ".envrc", ".netrc", "_netrc", ".git-credentials", ".pypirc", ".npmrc", ".pgpass",
      ".s3cfg", ".boto", "token", ".token", "stored_tokens", "credentials", "credentials.json", "kaggle.json",
      "secrets.json", "secrets.toml", "secrets.y*ml", ".*_history", ".secrets*", "*api[-_]key", "*api[-_]key.*",
      "*apikey.*", "*hf[-_]token", "*auth[-_]token", "*access[-_]token", "*[-_]token.txt", "token.txt",
      // Keys.
      "*.pem", "*.key", "*.p12", "*.pfx", "*.ppk", "*.jks", "id_rsa*", "id_dsa*", "id_ecdsa*", "id_ed25519*",
      // Folders of either.
      ".ssh", ".gnupg", ".aws", ".azure", ".kube", ".docker", ".config"};
  const std::string name = path.filename();
  return std::ranges::any_of(kGlobs, [&](const char* glob) { return fnmatch(glob, name.c_str(), FNM_CASEFOLD) == 0; });
}

bool holds_private_key(const fs::path& file) {
  constexpr std::uint64_t kLargestKeyBytes = 1 << 14;
  const InputFile opened(file);
  if (opened.size() > kLargestKeyBytes) return false;
  const std::string text = opened.read_all();
  return text.find("PRIVATE KEY-----") != std::string::npos || text.find("PRIVATE KEY BLOCK-----") != std::string::npos;
}

}  // namespace welter::storage
