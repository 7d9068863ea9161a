# Builds the CUDA back end for the host. include/ comes first on the path, and so replaces CUDA's headers and src/cuda/ptx/.
file(GLOB machine_sources CONFIGURE_DEPENDS machine/*.cpp)
include(${PROJECT_SOURCE_DIR}/src/cuda/sources.cmake)

add_library(latentkv_cuda OBJECT ${machine_sources} ${host_sources} ${kernel_sources})
target_include_directories(latentkv_cuda PUBLIC include)
target_link_libraries(latentkv_cuda PRIVATE latentkv_options)
target_compile_options(latentkv_cuda PRIVATE -march=native -fno-trapping-math)
target_compile_definitions(latentkv_cuda PRIVATE LATENTKV_ARCHITECTURES="emulator")
target_link_options(latentkv_cuda INTERFACE -fsanitize=alignment)

# A GPU faults on a misaligned access, so the host must too. -O1 compiles unrolled kernels several times sooner than -O3.
set(kernel_flags -include cuda_runtime.h -O1 -g1 -fno-strict-aliasing -Wno-unknown-pragmas -Wno-sign-compare -Wno-psabi
                 -fsanitize=alignment -fno-sanitize-recover=alignment)
set_source_files_properties(${kernel_sources} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "${kernel_flags}")

find_package(GTest QUIET)
if(LATENTKV_TESTS AND GTest_FOUND)
  add_executable(latentkv_emulator_tests faults_test.cu instructions_test.cu workspace_test.cpp)
  set_source_files_properties(faults_test.cu instructions_test.cu PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "${kernel_flags}")
  target_link_libraries(latentkv_emulator_tests PRIVATE latentkv_cuda latentkv_options GTest::gtest_main)
  add_test(NAME latentkv_emulator_tests COMMAND latentkv_emulator_tests --gtest_brief=1)
endif()
