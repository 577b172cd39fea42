welter_add_subject(weights DEPENDS storage
  HEADERS decode_ahead.hpp linear.hpp matrix.hpp merge.hpp plan.hpp product.hpp routing.hpp
  SOURCES
    layout/codebook.cpp layout/sections.cpp
    cpu/backend.cpp cpu/kernels.cpp cpu/kernels_portable.cpp cpu/product.cpp
    matrix/backend.cpp matrix/encode.cpp matrix/matrix.cpp
    schedule/cost_model.cpp schedule/experts_rule.cpp schedule/fused_plan.cpp schedule/plan.cpp schedule/schedule.cpp
    schedule/schedule_rule.cpp
    linear/linear.cpp linear/norm.cpp linear/product.cpp linear/routing.cpp linear/scheduler.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(welter_weights PRIVATE cpu/kernels_avx2.cpp cpu/kernels_avx512.cpp)
endif()
if(NOT WELTER_HAS_CUDA)
  return()
endif()

target_sources(welter_weights PRIVATE
  cuda/backend.cpp cuda/decode.cu cuda/encode.cu cuda/norm.cu cuda/routing.cu cuda/rows.cu cuda/gemm/launch.cpp
  cuda/sm80/mma_kernel.cu linear/cublas.cpp)
target_link_libraries(welter_weights PRIVATE ${CMAKE_DL_LIBS})

# wgmma exists only in sm_90a, which runs on no other GPU, and which older CMake cannot name.
welter_add_objects(welter_sm90 cuda/sm90/experts_kernel.cu cuda/sm90/wgmma_kernel.cu)
set_target_properties(welter_sm90 PROPERTIES CUDA_ARCHITECTURES OFF WELTER_HOPPER_ONLY ON)
target_compile_options(welter_sm90 PRIVATE -gencode=arch=compute_90a,code=sm_90a)
