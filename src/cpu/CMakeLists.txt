target_sources(
    welter PRIVATE backend.cpp kernels.cpp kernels_avx2.cpp kernels_avx512.cpp kernels_portable.cpp product.cpp)
