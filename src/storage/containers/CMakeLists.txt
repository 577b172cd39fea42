welter_add_subject(storage/containers DEPENDS storage/format
  SOURCES archive.cpp containers.cpp pickle.cpp)
target_include_directories(welter_storage_containers SYSTEM PRIVATE ${ARCHIVE_INCLUDE_DIR})
target_link_libraries(welter_storage_containers PRIVATE ${WELTER_ARCHIVE_LIBRARIES})
