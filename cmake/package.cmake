# Installs the library and its header for find_package(anyattn).
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/anyattn)
install(TARGETS anyattn EXPORT anyattn
  INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/anyattn TYPE INCLUDE)
install(EXPORT anyattn NAMESPACE anyattn:: FILE anyattn-config.cmake DESTINATION ${package_folder})
write_basic_package_version_file(anyattn-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/anyattn-config-version.cmake DESTINATION ${package_folder})
