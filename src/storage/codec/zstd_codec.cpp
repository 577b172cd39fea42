#include "storage/codec/zstd_codec.hpp"

#include <zstd.h>

#include <memory>
#include <new>

namespace welter::codec {
namespace {

template <class Context>
Context* checked(Context* context) {
  if (context == nullptr) throw std::bad_alloc();
  return context;
}

}  // namespace

void encode_zstd(Bytes original, std::vector<std::byte>& frame) {
  thread_local const std::unique_ptr<ZSTD_CCtx, decltype(&ZSTD_freeCCtx)> context(checked(ZSTD_createCCtx()),
                                                                                  ZSTD_freeCCtx);
  frame.resize(ZSTD_compressBound(original.size()));
  const std::size_t size = ZSTD_compressCCtx(context.get(), frame.data(), frame.size(), original.data(),
                                             original.size(), ZSTD_CLEVEL_DEFAULT);
  if (ZSTD_isError(size) != 0) throw Error(std::string("zstd failed: ") + ZSTD_getErrorName(size));
  frame.resize(size);
}

void decode_zstd(Bytes frame, MutableBytes original) {
  thread_local const std::unique_ptr<ZSTD_DCtx, decltype(&ZSTD_freeDCtx)> context(checked(ZSTD_createDCtx()),
                                                                                  ZSTD_freeDCtx);
  const std::size_t size =
      ZSTD_decompressDCtx(context.get(), original.data(), original.size(), frame.data(), frame.size());
  expect(size == original.size(), "a zstd frame does not give the bytes that it should");
}

}  // namespace welter::codec
