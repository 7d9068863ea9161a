add_library(latentkv_core OBJECT abi.cpp)
target_link_libraries(latentkv_core PRIVATE latentkv_options)
set_source_files_properties(abi.cpp PROPERTIES COMPILE_DEFINITIONS LATENTKV_VERSION="${PROJECT_VERSION}")
