# A build of its own, since libFuzzer needs Clang and the whole library instrumented. See `run`.
cmake_minimum_required(VERSION 3.25)
project(latentkv_fuzz LANGUAGES CXX)

set(LATENTKV_CUDA OFF)
set(LATENTKV_HIP OFF)
set(LATENTKV_SANITIZE ON)
add_compile_options(-O1 -gline-tables-only -fsanitize=fuzzer-no-link)
add_subdirectory(../.. library EXCLUDE_FROM_ALL)

foreach(fuzzer fuzz_arguments fuzz_indices)
  add_executable(${fuzzer} ${fuzzer}.cpp)
  target_link_libraries(${fuzzer} PRIVATE latentkv_objects)
  target_link_options(${fuzzer} PRIVATE -fsanitize=fuzzer)
endforeach()
