welter_add_tests(cpu_test kernels_test.cpp)
