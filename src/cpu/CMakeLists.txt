find_package(OpenMP REQUIRED COMPONENTS CXX)

add_library(latentkv_cpu OBJECT arena.cpp backend.cpp cache.cpp decode.cpp dispatch.cpp division.cpp fork.cpp index.cpp
                                merge.cpp threads.cpp top_k.cpp)
target_link_libraries(latentkv_cpu PUBLIC latentkv_options OpenMP::OpenMP_CXX)

# Only these files see an instruction set's flags. They are optimized in every kind of build, so that nothing they share
# with other files is left out of line, where the linker could pick the copy that the machine can't run.
# A build with sanitizers takes -O1, to compile sooner. There the oldest set is linked first, so its copies win.
function(add_instruction_set name)
  target_sources(latentkv_cpu PRIVATE isa/${name}.cpp)
  set_property(SOURCE isa/${name}.cpp PROPERTY COMPILE_OPTIONS -O$<IF:$<BOOL:${LATENTKV_SANITIZE}>,1,3>
                                               -fno-trapping-math ${ARGN})
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
  set(avx512_bf16 ${avx512} -mavx512vbmi -mavx512bf16)
  add_instruction_set(avx2 ${avx2})
  add_instruction_set(avx512 ${avx512})
  add_instruction_set(avx512_bf16 ${avx512_bf16})
  add_instruction_set(amx ${avx512_bf16} -mamx-tile -mamx-bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon)
endif()
