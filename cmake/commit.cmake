# Finds LATENTKV_COMMIT, which lkv_describe_system reports so that a measurement can name the code that it measured.
find_package(Git QUIET)
if(NOT LATENTKV_COMMIT AND GIT_FOUND AND EXISTS ${PROJECT_SOURCE_DIR}/.git)
  execute_process(COMMAND ${GIT_EXECUTABLE} -C ${PROJECT_SOURCE_DIR} describe --always --dirty --abbrev=12 --exclude=*
                  OUTPUT_VARIABLE LATENTKV_COMMIT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  # The log of HEAD grows with each commit and checkout, and then the build asks again.
  if(EXISTS ${PROJECT_SOURCE_DIR}/.git/logs/HEAD)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/.git/logs/HEAD)
  endif()
endif()
if(NOT LATENTKV_COMMIT)
  set(LATENTKV_COMMIT unknown)
endif()
