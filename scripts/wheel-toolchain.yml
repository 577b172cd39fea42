# What builds the portable wheel. The oldest toolkit that knows sm_120 gives code that every driver from 525 runs.
# build-wheel.sh adds the compiler for this processor, and an old sysroot that gives programs that need only glibc 2.28.
channels: [conda-forge]
dependencies:
  - cuda-version=12.8
  - cuda-nvcc
  - cuda-cudart-static
  - libcublas-dev
  - python=3.12
  - pip
  - bzip2
  - cli11
  - fmt=9
  - libarchive
  - libiconv
  - liblzma-devel
  - libopenssl-static
  - nlohmann_json
  - xxhash
  - zlib
  - zstd
