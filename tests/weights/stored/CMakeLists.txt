welter_add_tests(stored_test stored_test.cpp)
