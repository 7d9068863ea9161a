# The CPU back end and its tests alone, with GoogleTest from Debian's sources, for the cross-compiler of .ci/neon.
cmake_minimum_required(VERSION 3.25)
project(latentkv_arm LANGUAGES CXX)

get_filename_component(PROJECT_SOURCE_DIR ../../.. ABSOLUTE) # the files below expect the repository's root here
include(${PROJECT_SOURCE_DIR}/cmake/options.cmake)
add_subdirectory(${PROJECT_SOURCE_DIR}/src/cpu cpu)

set(gtest /usr/src/googletest/googletest)
add_library(gtest OBJECT ${gtest}/src/gtest-all.cc ${gtest}/src/gtest_main.cc)
target_include_directories(gtest SYSTEM PUBLIC ${gtest}/include ${gtest})

add_executable(arm_tests ../codec_test.cpp ../cpu_decode_test.cpp ../cpu_rows_test.cpp)
target_compile_options(arm_tests PRIVATE -O1)
target_link_libraries(arm_tests PRIVATE latentkv_cpu gtest)
