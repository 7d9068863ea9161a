cmake_minimum_required(VERSION 3.25)
project(latentkv VERSION 0.1.0 DESCRIPTION "MLA decode attention over a paged cache" LANGUAGES CXX)

if(SKBUILD)
  set(CMAKE_INSTALL_LIBDIR lib) # where the package looks
endif()
include(CheckLanguage)
include(GNUInstallDirs)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The kind of build" FORCE)
endif()

if(NOT DEFINED LATENTKV_CUDA)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    set(nvcc_found ON)
  endif()
endif()
find_program(LATENTKV_HIP_COMPILER clang++-22 DOC "clang 22 or later, with lld, for the AMD kernels")
if(LATENTKV_HIP_COMPILER)
  set(clang_found ON)
endif()
if(PROJECT_IS_TOP_LEVEL AND NOT SKBUILD)
  set(development ON)
endif()
if(SKBUILD OR Python_EXECUTABLE)
  set(python_named ON)
endif()

option(LATENTKV_CUDA "Build the CUDA back end (default: where nvcc is found)" ${nvcc_found})
option(LATENTKV_HIP "Build the AMD back end (default: where clang 22 is found)" ${clang_found})
option(LATENTKV_PYTHON "Build the Python binding (default: where Python_EXECUTABLE is given)" ${python_named})
option(LATENTKV_TESTS "Build the C++ tests, where GoogleTest is found" ${development})
option(LATENTKV_EMULATOR "Build the CUDA kernels for the host, to test them with no GPU" OFF)
option(LATENTKV_EXECUTOR "Link a stand-in for the HIP runtime, to test the AMD kernels with no GPU" OFF)
option(LATENTKV_SANITIZE "Build the host code with ASan and UBSan" OFF)
option(LATENTKV_STRICT "Make warnings and register spills errors" OFF)

# A development build leaves its shared libraries inside the package, so that PYTHONPATH=python runs it.
if(development AND LATENTKV_PYTHON AND NOT CMAKE_LIBRARY_OUTPUT_DIRECTORY)
  set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/python/latentkv/lib)
  file(WRITE ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/.gitignore "*\n") # which keeps them out of commits and wheels
endif()
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_INSTALL_RPATH $ORIGIN)
set(CMAKE_BUILD_RPATH $ORIGIN) # so that a copy of the folder loads its own library, not the original

if(LATENTKV_EMULATOR)
  set(LATENTKV_CUDA OFF) # the emulator takes its place
endif()
if(LATENTKV_EXECUTOR)
  set(LATENTKV_HIP ON)
endif()
if(LATENTKV_HIP AND NOT LATENTKV_HIP_COMPILER)
  message(FATAL_ERROR "The AMD back end needs clang++-22 and lld 22 on PATH, or LATENTKV_HIP_COMPILER.")
endif()
if(LATENTKV_CUDA)
  set(CMAKE_CUDA_ARCHITECTURES OFF) # each kernel names its own
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
  # With several toolkits installed, FindCUDAToolkit may otherwise take the runtime of another than nvcc's own.
  find_library(CUDA_cudart_static_LIBRARY cudart_static PATHS ${CMAKE_CUDA_HOST_IMPLICIT_LINK_DIRECTORIES}
               NO_DEFAULT_PATH)
endif()
include(cmake/options.cmake)

enable_testing()
add_subdirectory(src/core)
add_subdirectory(src/cpu)
if(LATENTKV_CUDA)
  add_subdirectory(src/cuda)
  target_compile_definitions(latentkv_core PRIVATE LATENTKV_WITH_CUDA)
elseif(LATENTKV_EMULATOR)
  add_subdirectory(tests/emulator)
  target_compile_definitions(latentkv_core PRIVATE LATENTKV_WITH_CUDA LATENTKV_WITH_EMULATOR)
endif()
if(LATENTKV_HIP)
  include(cmake/hip.cmake)
  add_subdirectory(src/hip)
elseif(NOT LATENTKV_HIP_COMPILER)
  message(NOTICE "The AMD back end is left out: it needs clang++-22 and lld 22 on PATH, or LATENTKV_HIP_COMPILER.")
endif()
if(LATENTKV_EXECUTOR)
  add_subdirectory(tests/executor)
  target_compile_definitions(latentkv_core PRIVATE LATENTKV_WITH_EXECUTOR)
  # No symbol of the stand-in is linked. The back end finds it loaded, as it would a framework's runtime.
  target_link_libraries(latentkv_hip_runtime PUBLIC amdhip64)
  target_link_options(latentkv_hip_runtime INTERFACE LINKER:--no-as-needed)
endif()

# Linking this gives a target all of the library's objects, hidden symbols included.
add_library(latentkv_objects INTERFACE)
foreach(part latentkv_core latentkv_cpu latentkv_cuda latentkv_hip latentkv_hip_runtime)
  if(TARGET ${part})
    target_sources(latentkv_objects INTERFACE $<TARGET_OBJECTS:${part}>)
    target_link_libraries(latentkv_objects INTERFACE ${part})
  endif()
endforeach()
target_link_libraries(latentkv_objects INTERFACE latentkv_options)

add_library(latentkv SHARED)
add_library(latentkv::latentkv ALIAS latentkv)
target_link_libraries(latentkv PRIVATE latentkv_objects)
target_include_directories(latentkv INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                              $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_options(latentkv PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)
# The C ABI only grows, so its number stays 0. A VERSION would make the soname a link, which a wheel can't hold.
set_target_properties(latentkv PROPERTIES SOVERSION 0 LINK_DEPENDS ${PROJECT_SOURCE_DIR}/cmake/exports.map)

if(LATENTKV_PYTHON)
  add_subdirectory(src/python)
  add_subdirectory(src/probe)
endif()
include(cmake/install.cmake)

if(LATENTKV_TESTS)
  add_subdirectory(tests/cpp)
endif()
