// Usage: fuzz_NAME [libFuzzer's flags] CORPUS_FOLDER. The target's seeds are put in the folder first.
#include "storage/fuzz/targets.hpp"
#include "support/checkpoints.hpp"

namespace {

using namespace welter::testing;

const FuzzTarget& target() { return *std::ranges::find(fuzz_targets(), WELTER_FUZZ_TARGET, &FuzzTarget::name); }

}  // namespace

extern "C" int LLVMFuzzerInitialize(const int* argc, char*** argv) {
  const std::filesystem::path corpus = (*argv)[*argc - 1];
  if (!std::filesystem::is_directory(corpus)) return 0;
  int number = 0;
  for (const ByteVector& seed : target().seeds()) {
    write_file(corpus / ("seed-" + std::to_string(number++)), welter::text_of(seed));
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::byte* data, std::size_t size) {
  failure_of([&] { target().run({data, size}); });
  return 0;
}
