if(NOT WELTER_HAS_CUDA)
  return()
endif()

target_sources(welter PRIVATE backend.cpp decode.cu encode.cu norm.cu routing.cu rows.cu fused/launch.cpp fused/mma_kernel.cu)
target_sources(welter PRIVATE stored_decode.cu stored_loader.cpp)
target_sources(welter PRIVATE cache_attention.cu cache_pages.cu)

# wgmma exists only in sm_90a, which runs on no other GPU, and which older CMake cannot name.
add_library(welter_hopper OBJECT fused/experts_kernel.cu fused/wgmma_kernel.cu)
set_target_properties(welter_hopper PROPERTIES CUDA_ARCHITECTURES OFF CUDA_VISIBILITY_PRESET hidden WELTER_HOPPER_ONLY ON)
target_compile_options(welter_hopper PRIVATE -gencode=arch=compute_90a,code=sm_90a)
target_include_directories(welter_hopper PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_sources(welter PRIVATE $<TARGET_OBJECTS:welter_hopper>)
