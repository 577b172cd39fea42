welter_add_tests(bench_test stack_test.cpp trials_test.cpp)
target_link_libraries(bench_test PRIVATE welter_bench)
