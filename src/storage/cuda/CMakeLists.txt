welter_add_subject(storage/cuda DEPENDS storage/format SOURCES piece_decoder.cpp)
if(WELTER_HAS_CUDA)
  target_sources(welter_storage_cuda PRIVATE stored_decode.cu stored_loader.cpp)
endif()
