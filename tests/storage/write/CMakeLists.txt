welter_add_tests(write_test delta_test.cpp file_system_test.cpp pack_test.cpp save_test.cpp)
