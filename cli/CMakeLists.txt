add_executable(welter_cli
  bench.cpp bundle.cpp bundle_text.cpp check.cpp check_cache.cpp doctor.cpp gain.cpp main.cpp pipes.cpp terminal.cpp
  tune.cpp)
set_target_properties(welter_cli PROPERTIES OUTPUT_NAME welter)
target_compile_definitions(welter_cli PRIVATE $<$<BOOL:${WELTER_HAS_CUDA}>:WELTER_HAS_CUDA> WELTER_VERSION="${PROJECT_VERSION}")
# In this order the archive supplies only what the library does not export: the benchmark's clock and cuBLAS.
target_link_libraries(welter_cli PRIVATE welter_bench welter welter_private CLI11::CLI11 fmt::fmt nlohmann_json::nlohmann_json)
# Nothing here is hot, and optimising CLI11 takes longer than building the library.
target_compile_options(welter_cli PRIVATE -O0)
