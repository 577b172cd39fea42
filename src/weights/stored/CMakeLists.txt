welter_add_subject(weights/stored DEPENDS base SOURCES stored_values.cpp)
if(WELTER_HAS_CUDA)
  target_sources(welter_weights_stored PRIVATE kernels.cu)
endif()
