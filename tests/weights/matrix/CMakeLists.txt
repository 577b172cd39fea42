welter_add_tests(matrix_test matrix_test.cpp)
target_link_libraries(matrix_test PRIVATE OpenMP::OpenMP_CXX)
