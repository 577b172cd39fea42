welter_add_tests(bundle_test damage_test.cpp pack_test.cpp parsers_test.cpp reader_test.cpp)
