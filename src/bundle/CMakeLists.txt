# What runs once for each file or folder is compiled for a short build, and not for speed.
set(cold base.cpp base_name.cpp base_places.cpp current_manifest.cpp excerpt.cpp hub.cpp in_place.cpp manifest_edit.cpp
         new_delta.cpp open_tensors.cpp original.cpp pack.cpp pack_in_place.cpp packer.cpp permissions.cpp save.cpp
         secrets.cpp staging.cpp stored_bundle.cpp tensor_file.cpp unpack.cpp unpack_in_place.cpp unpacked_file.cpp
         update.cpp verify.cpp walk.cpp weights.cpp writers.cpp)
target_sources(welter_storage PRIVATE ${cold}
  blob.cpp blob_writer.cpp config.cpp containers.cpp dtype.cpp file.cpp file_packer.cpp index.cpp manifest.cpp
  packed_file.cpp pieces.cpp record.cpp report.cpp safetensors.cpp shared_tensors.cpp text.cpp work.cpp)
set_source_files_properties(${cold} TARGET_DIRECTORY welter_storage PROPERTIES COMPILE_OPTIONS -O1)
target_link_libraries(welter_storage PRIVATE nlohmann_json::nlohmann_json OpenSSL::Crypto)
