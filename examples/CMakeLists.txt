# Builds against an installed latentkv, as your own project would:
#   cmake -S examples -B build/examples -Dlatentkv_ROOT=<install prefix, or the Python package's folder>
cmake_minimum_required(VERSION 3.20)
project(latentkv_examples LANGUAGES C CXX)

find_package(latentkv 0.1 REQUIRED)

add_executable(decode_c c/decode.c)
target_link_libraries(decode_c PRIVATE latentkv::latentkv)

add_executable(decode_cpp cpp/decode.cpp)
target_compile_features(decode_cpp PRIVATE cxx_std_20)
target_link_libraries(decode_cpp PRIVATE latentkv::latentkv)

enable_testing()
add_test(NAME decode_c COMMAND decode_c)
add_test(NAME decode_cpp COMMAND decode_cpp)
