file(GLOB runtime_sources CONFIGURE_DEPENDS runtime/*.cpp)
file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS *.cpp)
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS *.hip)
list(REMOVE_ITEM host_sources ${runtime_sources})

# The benchmark's probe launches its kernel through this too.
add_library(latentkv_hip_runtime OBJECT ${runtime_sources})
target_link_libraries(latentkv_hip_runtime PRIVATE latentkv_options PUBLIC ${CMAKE_DL_LIBS})

add_library(latentkv_hip OBJECT ${host_sources})
target_link_libraries(latentkv_hip PRIVATE latentkv_options)
embed_code_objects(latentkv_hip ${kernel_sources})

list(JOIN LATENTKV_HIP_TARGETS " " targets)
set_source_files_properties(backend.cpp PROPERTIES COMPILE_DEFINITIONS LATENTKV_ARCHITECTURES="${targets}")
