welter_add_tests(read_test damage_test.cpp reader_test.cpp)
