# Links the subjects into the one shared library.
#
# It exports the declarations that stand between `#pragma GCC visibility` lines: those of include/welter/, and the few in
# src/ that only our own program and Python extension call.
# SOVERSION rises when a program that was linked against the last release would no longer run.
get_property(object_libraries GLOBAL PROPERTY WELTER_OBJECT_LIBRARIES)
set(export_map ${CMAKE_CURRENT_LIST_DIR}/exports.map)
add_library(welter SHARED)
set_target_properties(welter PROPERTIES SOVERSION 0 LINKER_LANGUAGE CXX LINK_DEPENDS ${export_map})
target_include_directories(welter INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(welter PRIVATE ${object_libraries})
target_link_options(welter PRIVATE LINKER:--version-script=${export_map})

# The same objects as an archive, for code of ours that calls what is not exported. It is never installed.
add_library(welter_private STATIC)
set_target_properties(welter_private PROPERTIES LINKER_LANGUAGE CXX)
target_include_directories(welter_private INTERFACE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(welter_private PRIVATE ${object_libraries})
