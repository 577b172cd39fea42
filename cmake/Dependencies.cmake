# Stops with the command that installs whatever is missing.
set(missing_packages "")
macro(welter_find_package name debian_package)
  find_package(${name} QUIET ${ARGN})
  if(NOT ${name}_FOUND)
    string(APPEND missing_packages " ${debian_package}")
  endif()
endmacro()
macro(welter_find_header variable header debian_package)
  find_path(${variable} ${header})
  if(NOT ${variable})
    string(APPEND missing_packages " ${debian_package}")
  endif()
endmacro()

welter_find_package(fmt libfmt-dev)
welter_find_package(OpenMP libomp-dev COMPONENTS CXX)
welter_find_package(nlohmann_json nlohmann-json3-dev)
welter_find_package(CLI11 libcli11-dev)
# For SHA-256 alone, which is a few kilobytes of it.
set(OPENSSL_USE_STATIC_LIBS ON)
welter_find_package(OpenSSL libssl-dev COMPONENTS Crypto)
welter_find_header(XXHASH_INCLUDE_DIR xxhash.h libxxhash-dev)
welter_find_header(ZSTD_INCLUDE_DIR zstd.h libzstd-dev)
# libarchive is linked statically too, since its shared library brings every other format, libxml2 and ICU with it.
welter_find_header(ARCHIVE_INCLUDE_DIR archive.h "libarchive-dev libbz2-dev liblzma-dev nettle-dev zlib1g-dev")
set(WELTER_ARCHIVE_LIBRARIES "-l:libarchive.a -l:libnettle.a -lbz2 -llzma -lz -lzstd" CACHE STRING
    "How to link libarchive's zip and tar readers. -larchive takes the shared library.")

if(missing_packages)
  message(FATAL_ERROR "Some of Welter's build dependencies are missing. On Debian or Ubuntu, install them with:\n"
                      "  sudo apt-get install${missing_packages}")
endif()
