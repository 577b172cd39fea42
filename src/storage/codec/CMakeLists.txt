welter_add_subject(storage/codec DEPENDS base
  SOURCES chunk.cpp delta_codec.cpp delta_plan.cpp dispatch.cpp float_codec.cpp float_plan.cpp kernels_portable.cpp
          ladder_codec.cpp levels.cpp rans.cpp zstd_codec.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(welter_storage_codec PRIVATE kernels_avx2.cpp kernels_avx512.cpp)
  set_source_files_properties(kernels_avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mbmi;-mbmi2")
  set_source_files_properties(kernels_avx512.cpp PROPERTIES
                              COMPILE_OPTIONS "-mavx512bw;-mavx512vl;-mavx512vbmi;-mavx512vbmi2;-mfma;-mbmi;-mbmi2")
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL aarch64)
  target_sources(welter_storage_codec PRIVATE kernels_neon.cpp)
endif()

find_library(ZSTD_LIBRARY zstd REQUIRED)
target_include_directories(welter_storage_codec SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR} ${ZSTD_INCLUDE_DIR})
target_link_libraries(welter_storage_codec PRIVATE ${ZSTD_LIBRARY})
