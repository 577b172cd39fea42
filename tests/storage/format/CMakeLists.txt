welter_add_tests(format_test parsers_test.cpp)
