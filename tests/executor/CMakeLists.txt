# The executor of AMD machine code, and the stand-in for the HIP runtime in front of it.
cmake_path(GET LATENTKV_HIP_COMPILER PARENT_PATH compiler_folder)
find_program(LATENTKV_OBJDUMP NAMES llvm-objdump-22 llvm-objdump HINTS ${compiler_folder} REQUIRED)

file(GLOB machine_sources CONFIGURE_DEPENDS machine/*.cpp isa/*.cpp)
add_library(latentkv_executor OBJECT ${machine_sources})
target_include_directories(latentkv_executor PUBLIC .)
target_link_libraries(latentkv_executor PRIVATE latentkv_options)
target_compile_definitions(latentkv_executor PRIVATE LATENTKV_OBJDUMP="${LATENTKV_OBJDUMP}")
# A product and a sum must round as the instruction says, so the compiler may not fuse them.
target_compile_options(latentkv_executor PRIVATE -O2 -march=native -mprefer-vector-width=512 -ffp-contract=off
                                                 -fno-trapping-math -fno-math-errno)
set_source_files_properties(isa/matrix.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=fast) # its products are exact

file(GLOB runtime_sources CONFIGURE_DEPENDS runtime/*.cpp)
add_library(amdhip64 SHARED ${runtime_sources})
target_include_directories(amdhip64 PUBLIC .)
target_link_libraries(amdhip64 PRIVATE latentkv_executor latentkv_options)
target_compile_options(amdhip64 PRIVATE -O1)
# It must never lie beside the library, where it could pass for the real one.
set_target_properties(amdhip64 PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

add_executable(latentkv_unknown_instructions unknown_instructions.cpp)
target_link_libraries(latentkv_unknown_instructions PRIVATE latentkv_executor latentkv_options)

find_package(GTest QUIET)
if(LATENTKV_TESTS AND GTest_FOUND)
  add_executable(latentkv_executor_tests tests/faults_test.cpp tests/instructions_test.cpp tests/runtime_test.cpp)
  embed_code_objects(latentkv_executor_tests tests/faults.hip tests/instructions.hip)
  target_link_libraries(latentkv_executor_tests PRIVATE amdhip64 latentkv_options GTest::gtest_main)
  target_compile_options(latentkv_executor_tests PRIVATE -O0) # they take far longer to compile than to run
  add_test(NAME latentkv_executor_tests COMMAND latentkv_executor_tests --gtest_brief=1)
endif()
