# Builds AMD kernels with clang alone, as bare code objects, and puts them inside a library.
set(LATENTKV_HIP_TARGETS gfx950 gfx942)

# Without a cuid, the same source gives the same bytes in any build folder.
set(LATENTKV_HIP_FLAGS
    -x hip -std=c++20 -O3 --offload-device-only --no-gpu-bundle-output -nogpuinc -nogpulib -fuse-cuid=none
    -mcode-object-version=5 -Wall -Wextra -Wframe-larger-than=0 -I${PROJECT_SOURCE_DIR}/include
    -I${PROJECT_SOURCE_DIR}/src -include ${PROJECT_SOURCE_DIR}/src/hip/amdgcn.hpp)
# The compiler then makes no misaligned access of its own, so the executor may report each one as a fault.
list(APPEND LATENTKV_HIP_FLAGS -Xclang=-target-feature -Xclang=-unaligned-access-mode)
# The decode kernels fill nearly all 512 registers, and spill without any one of these. They keep sums where arithmetic
# can reach them, leave alone the branches that all lanes take together, and hoist fewer constants out of loops.
list(APPEND LATENTKV_HIP_FLAGS -mllvm=-amdgpu-mfma-vgpr-form -mllvm=-structurizecfg-skip-uniform-regions
     -mllvm=-disable-machine-licm)
# The kernel for two formats has more branches than the inliner otherwise allows, and a call needs scratch memory.
list(APPEND LATENTKV_HIP_FLAGS -mllvm=-amdgpu-inline-max-bb=0)

# A clang may lack the newest target, or the linker that finishes a code object.
function(builds_code_objects result compiler)
  list(GET LATENTKV_HIP_TARGETS 0 newest)
  execute_process(COMMAND ${compiler} ${LATENTKV_HIP_FLAGS} --offload-arch=${newest} -c /dev/null
                          -o ${PROJECT_BINARY_DIR}/CMakeFiles/empty.co RESULT_VARIABLE failed OUTPUT_QUIET ERROR_QUIET)
  if(failed)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

function(find_hip_compiler)
  find_program(LATENTKV_HIP_COMPILER clang++-22 VALIDATOR builds_code_objects DOC "clang 22, for the AMD kernels")
endfunction()

# Gives `library` the code_objects() of src/hip/runtime/code_objects.hpp, for .hip files under the current folder. Each
# is left in the build folder too, as <source>.<target>.co.
function(embed_code_objects library)
  if(LATENTKV_STRICT)
    list(APPEND LATENTKV_HIP_FLAGS -Werror) # a kernel has a frame only if it spills
  endif()
  foreach(source IN LISTS ARGN)
    cmake_path(ABSOLUTE_PATH source)
    cmake_path(RELATIVE_PATH source OUTPUT_VARIABLE name)
    cmake_path(REMOVE_EXTENSION name)
    foreach(target IN LISTS LATENTKV_HIP_TARGETS)
      set(object ${name}.${target}.co)
      set(path ${CMAKE_CURRENT_BINARY_DIR}/${object})
      cmake_path(GET path PARENT_PATH folder)
      file(MAKE_DIRECTORY ${folder})
      set(compile ${LATENTKV_HIP_COMPILER} ${LATENTKV_HIP_FLAGS} --offload-arch=${target} ${source})
      # clang ignores -MD for device code, so its front end is asked for the headers, in a step of its own. The other
      # step names no build folder, so a compiler cache serves them all.
      add_custom_command(
        OUTPUT ${object}
        COMMAND ${compile} -E -o /dev/null -Xclang -dependency-file -Xclang ${path}.d -Xclang -MT -Xclang ${object}
        COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} ${compile} -c -o ${object}
        DEPENDS ${source}
        DEPFILE ${path}.d
        VERBATIM)
      list(APPEND objects ${path})
      string(MAKE_C_IDENTIFIER lkv_${name}_${target} symbol)
      string(APPEND images "LKV_EMBED(${symbol}, \"${path}\");\n")
      string(APPEND rows "{\"${name}\", \"${target}\", ${symbol}},\n")
    endforeach()
  endforeach()
  set(table ${CMAKE_CURRENT_BINARY_DIR}/${library}_code_objects.cpp)
  configure_file(${PROJECT_SOURCE_DIR}/cmake/code_objects.cpp.in ${table} @ONLY)
  set_source_files_properties(${table} PROPERTIES OBJECT_DEPENDS "${objects}")
  target_sources(${library} PRIVATE ${table})
  set_target_properties(${library} PROPERTIES CODE_OBJECTS "${objects}")
endfunction()
