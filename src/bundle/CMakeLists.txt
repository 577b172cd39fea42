target_sources(welter PRIVATE
  blob.cpp blob_writer.cpp config.cpp dtype.cpp file.cpp file_packer.cpp index.cpp manifest.cpp pack.cpp
  packed_file.cpp pieces.cpp record.cpp report.cpp safetensors.cpp staging.cpp stored_bundle.cpp tensor_file.cpp text.cpp
  unpack.cpp walk.cpp work.cpp)
target_link_libraries(welter PRIVATE nlohmann_json::nlohmann_json)
