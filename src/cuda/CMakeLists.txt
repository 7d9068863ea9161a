set(LATENTKV_CUDA_ARCHITECTURES "80;86;89;90;100;120"
    CACHE STRING "GPUs to build the portable kernels for, with PTX for the first; 90 alone is a quick build for Hopper")

find_package(CUDAToolkit 12.8 REQUIRED)
include(sources.cmake)

add_library(latentkv_cuda OBJECT ${host_sources} ${kernel_sources})
target_link_libraries(latentkv_cuda PRIVATE latentkv_options PUBLIC CUDA::cudart_static)
target_compile_options(latentkv_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills>)

list(GET LATENTKV_CUDA_ARCHITECTURES 0 oldest)
set(portable_flags -gencode=arch=compute_${oldest},code=compute_${oldest})
set(portable_decode_flags ${portable_flags})
foreach(architecture IN LISTS LATENTKV_CUDA_ARCHITECTURES)
  list(APPEND portable_flags -gencode=arch=compute_${architecture},code=sm_${architecture})
  # The portable decode kernel is long, and uses nothing newer than Ampere but dependent launch. So later GPUs share
  # sm_90's PTX, and sm_86 and sm_89 run sm_80's machine code.
  if(architecture GREATER_EQUAL 90)
    list(APPEND portable_decode_flags -gencode=arch=compute_90,code=sm_${architecture})
  elseif(architecture EQUAL oldest)
    list(APPEND portable_decode_flags -gencode=arch=compute_${architecture},code=sm_${architecture})
  endif()
endforeach()

# wgmma exists only on sm_90a.
foreach(source IN LISTS kernel_sources)
  if(source MATCHES "/(decode/hopper[^/]*/[^/]+|index/hopper.cu)$")
    set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS -gencode=arch=compute_90a,code=sm_90a)
  elseif(source MATCHES "/decode/portable[^/]*/[^/]+$")
    set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "${portable_decode_flags}")
  else()
    set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "${portable_flags}")
  endif()
endforeach()

list(JOIN LATENTKV_CUDA_ARCHITECTURES " " architectures)
set_source_files_properties(backend.cpp PROPERTIES COMPILE_DEFINITIONS LATENTKV_ARCHITECTURES="${architectures}")

# The test that holds the emulator to the hardware's results. It skips without a Hopper GPU.
find_package(GTest QUIET)
if(LATENTKV_TESTS AND GTest_FOUND)
  add_executable(latentkv_gpu_tests ${PROJECT_SOURCE_DIR}/tests/emulator/instructions_test.cu)
  target_compile_options(latentkv_gpu_tests PRIVATE -gencode=arch=compute_90a,code=sm_90a)
  target_link_libraries(latentkv_gpu_tests PRIVATE latentkv_cuda latentkv_options GTest::gtest_main)
  add_test(NAME latentkv_gpu_tests COMMAND latentkv_gpu_tests --gtest_brief=1)
endif()
