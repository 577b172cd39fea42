welter_add_tests(base_test base_test.cpp)
