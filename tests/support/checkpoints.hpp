// Small checkpoints, in memory and in a temporary folder.
#pragma once

#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>

#include "base/text.hpp"
#include "storage/format/safetensors.hpp"
#include "storage/read/recognise.hpp"
#include "support/floats.hpp"

namespace welter::testing {

struct TestTensor {
  std::string name;
  TensorType type;
  ByteVector data;
};

inline std::string with_length(const std::string& header) {
  const std::uint64_t length = header.size();
  return std::string(text_of(std::as_bytes(std::span(&length, 1)))) + header;
}

inline std::string safetensors_of(const std::vector<TestTensor>& tensors) {
  std::string header = R"({"__metadata__":{"format":"pt"})";
  std::string data;
  for (const TestTensor& tensor : tensors) {
    storage::append_entry({tensor.name, tensor.type, data.size(), data.size() + tensor.data.size()}, header += ',');
    data += text_of(tensor.data);
  }
  return with_length(header + '}') + data;
}

/// One tensor for each way of storing one: floats, a duplicate, zstd, plain, and empty.
inline std::vector<TestTensor> small_tensors() {
  return {{"mlp.up", {"BF16", {65, 128}}, weights(8320)},
          {"flag", {"U8", {3}}, noise(3)},
          {"empty", {"F32", {0, 7}}, {}},
          {"head", {"BF16", {65, 128}}, weights(8320)},
          {"ids", {"I64", {300}}, ByteVector(2400, std::byte{1})},
          {"noise", {"F16", {600}}, noise(1200)}};
}

inline std::string read_file(const std::filesystem::path& path) {
  return (std::ostringstream() << std::ifstream(path, std::ios::binary).rdbuf()).str();
}

inline void write_file(const std::filesystem::path& path, std::string_view bytes) {
  std::filesystem::create_directories(path.parent_path());
  std::filesystem::remove(path);  // Overwriting makes ext4 wait for the disk.
  std::ofstream(path, std::ios::binary) << bytes;
}

class TemporaryFolder {
 public:
  TemporaryFolder() {
    std::string name = std::filesystem::temp_directory_path() / "welter-test-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) throw std::runtime_error("cannot create " + name);
    path_ = name;
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() { std::filesystem::remove_all(path_); }

  std::filesystem::path operator/(const std::string& name) const { return path_ / name; }
  [[nodiscard]] std::ptrdiff_t entries() const { return std::distance(std::filesystem::directory_iterator(path_), {}); }

 private:
  std::filesystem::path path_;
};

/// The message of the `Error` that `action` throws.
template <class Action>
std::string failure_of(Action action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "(no error)";
}

}  // namespace welter::testing

#define EXPECT_FAILS(statement, text) \
  EXPECT_PRED_FORMAT2(::testing::IsSubstring, text, ::welter::testing::failure_of([&] { statement; }))
