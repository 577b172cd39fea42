add_library(welter_bench STATIC
  bench.cpp board.cpp cases.cpp cpu_rig.cpp cublas_control.cpp model_cases.cpp provenance.cpp results.cpp
  schedules.cpp summary.cpp trials.cpp workload.cpp)
target_include_directories(welter_bench PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(welter_bench PRIVATE fmt::fmt nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
# Nothing here is hot but the CPU's checks, and the build is the quicker for it.
target_compile_options(welter_bench PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O1>)
set_source_files_properties(cpu_rig.cpp PROPERTIES COMPILE_OPTIONS -O3)
if(WELTER_HAS_CUDA)
  target_sources(welter_bench PRIVATE gpu_checks.cu gpu_rig.cpp)
  target_link_libraries(welter_bench PRIVATE welter_cuda_runtime)
endif()

set(WELTER_CUTLASS "" CACHE PATH "CUTLASS's include folder, for `welter bench --cutlass`")
if(WELTER_HAS_CUDA AND WELTER_CUTLASS)
  target_sources(welter_bench PRIVATE cutlass_control.cu)
  set_source_files_properties(cutlass_control.cu PROPERTIES INCLUDE_DIRECTORIES ${WELTER_CUTLASS})
  set_source_files_properties(bench.cpp PROPERTIES COMPILE_DEFINITIONS WELTER_HAS_CUTLASS)
endif()

# Results name the commit that was built. Git's log of HEAD changes with every commit, and then CMake runs again.
execute_process(COMMAND git rev-parse --short=12 HEAD WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
  OUTPUT_VARIABLE commit OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
execute_process(COMMAND git rev-parse --path-format=absolute --git-path logs/HEAD WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
  OUTPUT_VARIABLE head_log OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(EXISTS "${head_log}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${head_log})
endif()
if(NOT commit)
  set(commit unknown)
endif()
set_source_files_properties(provenance.cpp PROPERTIES
  COMPILE_DEFINITIONS "WELTER_VERSION=\"${PROJECT_VERSION}\";WELTER_COMMIT=\"${commit}\"")
