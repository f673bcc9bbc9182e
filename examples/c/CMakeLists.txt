cmake_minimum_required(VERSION 3.22)
project(anyattn_example LANGUAGES C)

find_package(anyattn REQUIRED)
add_executable(example main.c)
target_link_libraries(example PRIVATE anyattn::anyattn)
