# Sets WELTER_HAS_CUDA, and the target welter_cuda_runtime for code that calls the CUDA runtime.
set(WELTER_HAS_CUDA OFF)
if(WELTER_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_banner)
    if(nvcc_banner MATCHES "release ([0-9.]+)" AND CMAKE_MATCH_1 VERSION_LESS 13.0)
      message(WARNING "Welter's kernels need CUDA 13, and ${CMAKE_CUDA_COMPILER} is ${CMAKE_MATCH_1}. For GPUs, "
                      "install cuda-toolkit-13-0 from NVIDIA, put its nvcc on the PATH, and run `make clean`.")
    else()
      set(WELTER_HAS_CUDA ON)
    endif()
  endif()
endif()

if(NOT WELTER_HAS_CUDA)
  message(STATUS "Welter: CPU-only build (nvcc 13 was not found, or WELTER_CUDA is off)")
  return()
endif()

# Machine code for Ampere and Hopper, and PTX that the driver compiles for every later GPU.
set(CMAKE_CUDA_ARCHITECTURES 80 90-real CACHE STRING "GPU architectures of the portable kernels")
enable_language(CUDA)
find_package(CUDAToolkit 13.0 REQUIRED)
# CMake knows nvcc's flag for C++20 only from 3.25.2 on.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA_STANDARD 20)
add_compile_options($<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)

# The static runtime opens the driver on first use, so that a CUDA build starts on a machine without one.
add_library(welter_cuda_runtime INTERFACE)
target_link_libraries(welter_cuda_runtime INTERFACE CUDA::cudart_static)
target_compile_definitions(welter_cuda_runtime INTERFACE WELTER_HAS_CUDA)
