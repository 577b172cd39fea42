welter_add_subject(kv DEPENDS base HEADERS kv_cache.hpp SOURCES cpu/attention.cpp kv_cache.cpp)
if(WELTER_HAS_CUDA)
  target_sources(welter_kv PRIVATE cuda/attention.cu cuda/latent.cu cuda/pages.cu)
endif()
