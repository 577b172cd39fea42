# A CPU-only build uses the headers too, since the rule and the checks of a plan know the kernels' limits.
welter_add_subject(weights/cuda DEPENDS weights/layout SOURCES backend.cpp)
if(NOT WELTER_HAS_CUDA)
  return()
endif()

target_sources(welter_weights_cuda PRIVATE
  decode.cu encode.cu norm.cu routing.cu rows.cu sm80/mma_kernel.cu sm90/launch.cpp)

# wgmma exists only in sm_90a, which runs on no other GPU, and which older CMake cannot name.
welter_add_objects(welter_sm90 sm90/experts_kernel.cu sm90/relay_kernel.cu sm90/wgmma_kernel.cu)
set_target_properties(welter_sm90 PROPERTIES CUDA_ARCHITECTURES OFF WELTER_HOPPER_ONLY ON)
target_compile_options(welter_sm90 PRIVATE -gencode=arch=compute_90a,code=sm_90a)
