# What `cmake --install` and the wheel hold. In the wheel, the prefix is the package's folder.
include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/latentkv)

if(SKBUILD)
  set(namelink NAMELINK_SKIP) # in a wheel the link would become a second copy
endif()
install(TARGETS latentkv EXPORT latentkv LIBRARY ${namelink})
install(DIRECTORY include/ TYPE INCLUDE)

# The library needs no other package, so its exported target is the whole configuration.
install(EXPORT latentkv NAMESPACE latentkv:: FILE latentkvConfig.cmake DESTINATION ${package_dir})
write_basic_package_version_file(latentkvConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/latentkvConfigVersion.cmake DESTINATION ${package_dir})

if(SKBUILD)
  install(TARGETS latentkv_binding DESTINATION lib)
endif()
