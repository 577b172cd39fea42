welter_add_subject(weights/cpu DEPENDS weights/layout SOURCES backend.cpp kernels.cpp kernels_portable.cpp product.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(welter_weights_cpu PRIVATE kernels_avx2.cpp kernels_avx512.cpp)
endif()
