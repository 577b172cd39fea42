welter_add_subject(storage/read DEPENDS storage/cuda
  SOURCES base.cpp base_places.cpp current_manifest.cpp file_names.cpp hub.cpp
          journal.cpp open_tensors.cpp original.cpp
          packed_file.cpp recognise.cpp report.cpp secrets.cpp stored_bundle.cpp tensor_file.cpp tensor_reader.cpp
          unpacked_file.cpp verify.cpp walk.cpp)
target_link_libraries(welter_storage_read PRIVATE nlohmann_json::nlohmann_json)
# This code runs once for each file or chunk, so it is compiled for a short build and not for speed.
target_compile_options(welter_storage_read PRIVATE -O1)
