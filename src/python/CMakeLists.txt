# The binding speaks tvm-ffi's stable C ABI and uses no Python header, so one build serves every Python.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
execute_process(COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(u.find_spec('tvm_ffi').origin)"
                OUTPUT_VARIABLE tvm_ffi_init OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT tvm_ffi_init)
  message(FATAL_ERROR "The binding needs tvm-ffi: run `${Python_EXECUTABLE} -m pip install apache-tvm-ffi`, "
                      "or pass -DLATENTKV_PYTHON=OFF.")
endif()
cmake_path(GET tvm_ffi_init PARENT_PATH tvm_ffi)

# tvm-ffi's own symbols stay undefined: its package has loaded them globally before it loads this module.
add_library(latentkv_binding MODULE binding.cpp packed_call.cpp)
target_include_directories(latentkv_binding SYSTEM PRIVATE ${tvm_ffi}/include ${tvm_ffi}/3rdparty/dlpack/include)
target_link_libraries(latentkv_binding PRIVATE latentkv latentkv_options)
