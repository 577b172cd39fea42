welter_add_tests(codec_test codec_test.cpp differences_test.cpp)
