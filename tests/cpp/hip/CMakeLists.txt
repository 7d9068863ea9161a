# The AMD back end's host code and row kernels, on the stand-in for the HIP runtime.
add_executable(latentkv_hip_tests devices_test.cpp rows_test.cpp workspace_test.cpp)
target_link_libraries(latentkv_hip_tests PRIVATE latentkv_objects GTest::gtest_main)
target_compile_options(latentkv_hip_tests PRIVATE -O0) # they compile for longer than they run
if(TARGET latentkv_probe)
  target_sources(latentkv_hip_tests PRIVATE probe_test.cpp)
  set_source_files_properties(probe_test.cpp PROPERTIES COMPILE_DEFINITIONS LATENTKV_PROBE="$<TARGET_FILE:latentkv_probe>")
  add_dependencies(latentkv_hip_tests latentkv_probe)
endif()
foreach(target IN LISTS LATENTKV_HIP_TARGETS)
  add_test(NAME latentkv_hip_tests_${target} COMMAND latentkv_hip_tests --gtest_brief=1)
  set_tests_properties(latentkv_hip_tests_${target} PROPERTIES ENVIRONMENT LATENTKV_EMULATE=${target})
endforeach()

# This one starts with no runtime loaded.
add_executable(latentkv_hip_loader_tests loader_test.cpp ${PROJECT_SOURCE_DIR}/src/hip/runtime/api.cpp)
target_link_libraries(latentkv_hip_loader_tests PRIVATE latentkv_options GTest::gtest_main ${CMAKE_DL_LIBS})
target_compile_options(latentkv_hip_loader_tests PRIVATE -O0)
target_compile_definitions(latentkv_hip_loader_tests PRIVATE LATENTKV_STAND_IN="$<TARGET_FILE:amdhip64>")
add_dependencies(latentkv_hip_loader_tests amdhip64)
add_test(NAME latentkv_hip_loader_tests COMMAND latentkv_hip_loader_tests --gtest_brief=1)

# The executor refuses an instruction only when a wave comes to it, and no test takes every branch.
add_test(NAME latentkv_executor_knows_every_instruction
         COMMAND latentkv_unknown_instructions $<TARGET_PROPERTY:latentkv_hip,CODE_OBJECTS> COMMAND_EXPAND_LISTS)

add_custom_target(latentkv_amd_tests DEPENDS latentkv_hip_tests latentkv_hip_loader_tests latentkv_executor_tests
                                             latentkv_unknown_instructions)
