add_library(latentkv_core OBJECT abi.cpp device.cpp check/argument.cpp check/cache.cpp check/decode.cpp
                                 check/index.cpp check/jobs.cpp check/requests.cpp check/values.cpp)
target_link_libraries(latentkv_core PRIVATE latentkv_options)

include(${PROJECT_SOURCE_DIR}/cmake/commit.cmake)
set_property(SOURCE abi.cpp PROPERTY COMPILE_DEFINITIONS LATENTKV_VERSION="${PROJECT_VERSION}"
                                     LATENTKV_COMMIT="${LATENTKV_COMMIT}")
