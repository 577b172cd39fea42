welter_add_tests(layout_test codebook_test.cpp)
