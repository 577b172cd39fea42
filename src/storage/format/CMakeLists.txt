welter_add_subject(storage/format DEPENDS storage/codec HEADERS bundle.hpp
  SOURCES base_name.cpp blob.cpp config.cpp dtype.cpp index.cpp manifest.cpp pieces.cpp record.cpp safetensors.cpp)
target_link_libraries(welter_storage_format PRIVATE nlohmann_json::nlohmann_json OpenSSL::Crypto)
