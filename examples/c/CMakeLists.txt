cmake_minimum_required(VERSION 3.22)
project(mlp LANGUAGES C)

find_package(welter 0.1 REQUIRED)
add_executable(mlp mlp.c)
target_link_libraries(mlp PRIVATE welter::welter)
