welter_add_tests(bundle_test damage_test.cpp delta_test.cpp file_system_test.cpp pack_test.cpp parsers_test.cpp reader_test.cpp
                 save_test.cpp)
