cmake_minimum_required(VERSION 3.22)
project(anyattn_example LANGUAGES CXX)

find_package(anyattn REQUIRED)
add_executable(example main.cpp)
target_compile_features(example PRIVATE cxx_std_17)
target_link_libraries(example PRIVATE anyattn::anyattn)
