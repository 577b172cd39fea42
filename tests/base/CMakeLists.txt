welter_add_tests(base_test base_test.cpp stand_in_test.cpp text_test.cpp thread_pool_test.cpp)
