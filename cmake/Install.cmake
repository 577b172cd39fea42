# `cmake --install`: the program, the library, the headers, and the package that gives welter::welter.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

file(RELATIVE_PATH library_folder ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(welter_cli PROPERTIES INSTALL_RPATH "$ORIGIN/${library_folder}")
install(TARGETS welter_cli)

target_compile_features(welter INTERFACE cxx_std_20)
install(TARGETS welter EXPORT welter INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/welter TYPE INCLUDE)

# Every dependency is private, so the exported target is the whole configuration.
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/welter)
install(EXPORT welter NAMESPACE welter:: FILE welterConfig.cmake DESTINATION ${package_folder})
write_basic_package_version_file(welterConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/welterConfigVersion.cmake DESTINATION ${package_folder})
