# Each folder of src/ is a subject: an object library that may include only its own headers and those of the subjects
# that it depends on.

# An object library that becomes part of libwelter.
function(welter_add_objects target)
  add_library(${target} OBJECT ${ARGN})
  set_target_properties(${target} PROPERTIES
    CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  set_property(GLOBAL APPEND PROPERTY WELTER_OBJECT_LIBRARIES ${target})
endfunction()

# Makes a target from the folder src/NAME: welter_kv from kv, and welter_weights_cpu from weights/cpu.
#   DEPENDS  the subjects below it. It may also use what those depend on.
#   HEADERS  its public headers, in include/welter/.
function(welter_add_subject name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "DEPENDS;HEADERS;SOURCES")
  string(REPLACE / _ target welter_${name})
  welter_add_objects(${target} ${arg_SOURCES})

  list(TRANSFORM arg_HEADERS PREPEND welter/)
  set(visible ${name} ${arg_HEADERS})
  foreach(below ${arg_DEPENDS})
    string(REPLACE / _ lower_target welter_${below})
    target_link_libraries(${target} PUBLIC ${lower_target})
    get_target_property(inherited ${lower_target} WELTER_VISIBLE)
    list(APPEND visible ${inherited})
  endforeach()
  list(REMOVE_DUPLICATES visible)
  set_target_properties(${target} PROPERTIES WELTER_VISIBLE "${visible}")

  # The compiler has one include path for all subjects, and the public headers of all lie in one folder. So the
  # includes are checked by a step of the build that runs before the subject is compiled.
  list(TRANSFORM arg_HEADERS PREPEND ${PROJECT_SOURCE_DIR}/include/ OUTPUT_VARIABLE files)
  set(path ${PROJECT_SOURCE_DIR}/src/${name})
  file(GLOB_RECURSE found CONFIGURE_DEPENDS ${path}/*.[ch]pp ${path}/*.cu ${path}/*.cuh)
  list(APPEND files ${found})
  set(script ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/CheckIncludes.cmake)
  add_custom_command(OUTPUT includes.checked
    COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -DSUBJECT=${name} "-DVISIBLE=${visible}" "-DFILES=${files}" -P ${script}
    COMMAND ${CMAKE_COMMAND} -E touch includes.checked
    DEPENDS ${files} ${script} COMMENT "Checking the includes of ${name}" VERBATIM)
  add_custom_target(${target}_includes DEPENDS includes.checked)
  add_dependencies(${target} ${target}_includes)
endfunction()
