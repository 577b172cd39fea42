# The extension module welter._core. Point Python_EXECUTABLE at the Python to build it for, which must have nanobind.
option(WELTER_PYTHON "Build the Python extension when Python_EXECUTABLE is given" ON)
if(NOT WELTER_PYTHON OR NOT (Python_EXECUTABLE OR SKBUILD))
  return()
endif()

find_package(Python 3.10 COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
if(NOT Python_FOUND)
  message(FATAL_ERROR "Python 3.10 or later and its headers are missing. Install them: sudo apt-get install python3-dev")
endif()
if(NOT nanobind_DIR)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
find_package(nanobind CONFIG QUIET)
if(NOT nanobind_FOUND)
  message(FATAL_ERROR "nanobind is missing. Install it: ${Python_EXECUTABLE} -m pip install nanobind")
endif()

file(GLOB binding_sources CONFIGURE_DEPENDS binding/*.cpp)
# STABLE_ABI takes effect in a wheel for Python 3.12 or later, which then serves them all.
nanobind_add_module(welter_python STABLE_ABI NB_SUPPRESS_WARNINGS ${binding_sources})
target_link_libraries(welter_python PRIVATE welter nlohmann_json::nlohmann_json)
target_include_directories(welter_python PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(welter_python PRIVATE WELTER_VERSION="${PROJECT_VERSION}")
set_target_properties(welter_python PROPERTIES OUTPUT_NAME _core)
foreach(runtime nanobind-static nanobind-static-abi3)
  if(TARGET ${runtime})
    target_compile_options(${runtime} PRIVATE -w)
  endif()
endforeach()

if(SKBUILD)
  # The wheel holds the extension, the library and the native program side by side.
  set_target_properties(welter_python welter_cli PROPERTIES INSTALL_RPATH "$ORIGIN;$ORIGIN/..")
  install(TARGETS welter_python welter welter_cli
          LIBRARY DESTINATION welter COMPONENT wheel NAMELINK_SKIP
          RUNTIME DESTINATION welter/bin COMPONENT wheel)
else()
  # In a checkout, python/ itself is the importable package.
  set(package ${CMAKE_CURRENT_SOURCE_DIR}/welter)
  set_target_properties(welter_python PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
  file(MAKE_DIRECTORY ${package}/bin)
  file(RELATIVE_PATH program ${package}/bin ${PROJECT_BINARY_DIR}/welter)
  file(CREATE_LINK ${program} ${package}/bin/welter SYMBOLIC)
endif()
