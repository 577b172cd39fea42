welter_add_tests(kv_test kv_test.cpp)
if(WELTER_HAS_CUDA)
  target_link_libraries(kv_test PRIVATE welter_cuda_runtime)
endif()
