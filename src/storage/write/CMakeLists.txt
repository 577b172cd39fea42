welter_add_subject(storage/write DEPENDS storage/containers storage/read
  SOURCES blob_writer.cpp excerpt.cpp file_packer.cpp in_place.cpp lone_blob.cpp manifest_edit.cpp new_delta.cpp
          pack.cpp pack_in_place.cpp packer.cpp save.cpp shared_tensors.cpp staging.cpp unpack.cpp unpack_in_place.cpp
          update.cpp)
# This code runs once for each file or chunk, so it is compiled for a short build and not for speed.
target_compile_options(welter_storage_write PRIVATE -O1)
