# What runs once for each file or folder is compiled for a short build, and not for speed.
set(cold base.cpp base_name.cpp excerpt.cpp pack.cpp pack_in_place.cpp packer.cpp staging.cpp stored_bundle.cpp
         surroundings.cpp tensor_file.cpp unpack.cpp update.cpp verify.cpp walk.cpp weights.cpp)
target_sources(welter_storage PRIVATE ${cold}
  blob.cpp blob_writer.cpp config.cpp containers.cpp dtype.cpp file.cpp file_packer.cpp index.cpp manifest.cpp
  packed_file.cpp pieces.cpp record.cpp report.cpp safetensors.cpp shared_tensors.cpp text.cpp work.cpp)
set_source_files_properties(${cold} TARGET_DIRECTORY welter_storage PROPERTIES COMPILE_OPTIONS -O1)
target_link_libraries(welter_storage PRIVATE nlohmann_json::nlohmann_json OpenSSL::Crypto)
