# How all of the project's own code is compiled. Link `latentkv_options` to get it.
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

add_library(latentkv_options INTERFACE)
target_compile_features(latentkv_options INTERFACE cxx_std_20)
target_include_directories(latentkv_options INTERFACE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_compile_options(latentkv_options INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>"
                                                  "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall>")

if(LATENTKV_STRICT)
  target_compile_options(
    latentkv_options INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:-Werror>"
                               "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills;-Xptxas=--warning-as-error>")
endif()

if(LATENTKV_SANITIZE)
  set(sanitizers -fsanitize=address -fsanitize=undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  target_compile_options(latentkv_options INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${sanitizers}>")
  target_link_options(latentkv_options INTERFACE ${sanitizers})
endif()

# CMake before 3.25.2 has no C++20 for nvcc, and would pass -std=c++17 after this flag if it inferred a level.
if(CMAKE_VERSION VERSION_LESS 3.25.2)
  set(CMAKE_CUDA_STANDARD_DEFAULT "")
  target_compile_options(latentkv_options INTERFACE $<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>)
else()
  set(CMAKE_CUDA_STANDARD 20)
endif()
