welter_add_subject(base HEADERS bf16.hpp call_options.hpp device.hpp error.hpp
  SOURCES device.cpp driver.cpp file.cpp permissions.cpp prefix_code.cpp stand_in.cpp synthetic.cpp text.cpp
          thread_pool.cpp work.cpp writers.cpp)
target_link_libraries(welter_base PUBLIC fmt::fmt OpenMP::OpenMP_CXX)
if(WELTER_HAS_CUDA)
  target_link_libraries(welter_base PUBLIC welter_cuda_runtime)
endif()
