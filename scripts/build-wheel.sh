#!/bin/sh
# Builds dist/welter-*.whl for glibc 2.28, drivers from 525 and Python from 3.12, with a toolchain from conda-forge.
# Usage: build-wheel.sh [TOOLCHAIN], from the root of a checkout. The toolchain's folder is made if it is missing.
set -eu

machine=$(uname -m)
platform=linux-$(echo "$machine" | sed s/x86_64/64/)
tools=${1:-$PWD/build/toolchain}
if [ ! -x "$tools/bin/nvcc" ]; then
  command -v micromamba >/dev/null || { echo "The wheel's toolchain is installed by micromamba: install that" >&2; exit 1; }
  micromamba create --quiet --yes --prefix "$tools" --file scripts/wheel-toolchain.yml \
    "gxx_$platform=13" "sysroot_$platform=2.28"
fi
export PATH="$tools/bin:$PATH" CMAKE_PREFIX_PATH="$tools"
export CC="$tools/bin/$machine-conda-linux-gnu-gcc" CXX="$tools/bin/$machine-conda-linux-gnu-g++"
export CUDACXX="$tools/bin/nvcc" CUDAHOSTCXX="$CXX"
# An old system's libstdc++ lacks C++20.
export LDFLAGS="-static-libstdc++ -Wl,--exclude-libs,ALL"

python -m pip install --quiet --disable-pip-version-check auditwheel patchelf wheel 'cmake>=3.26' ninja nanobind scikit-build-core
rm -rf build/wheel
python -m pip wheel --quiet --no-deps --no-build-isolation --wheel-dir build/wheel -C build-dir=build/wheel-tree \
  -C cmake.define.WELTER_ARCHIVE_LIBRARIES="-L$tools/lib -l:libarchive.a -l:libcrypto.a -liconv -lbz2 -llzma -lz -lzstd -ldl" .

# auditwheel would rename OpenMP's library, and a second copy beside PyTorch's starts a second pool of spinning threads.
# Under its own name, whichever copy is loaded first serves both.
wheel unpack --dest build/wheel build/wheel/*.whl
rm build/wheel/*.whl
package=$(echo build/wheel/*/welter)
cp -L "$tools/lib/libgomp.so.1" "$package"
for program in "$package"/*.so* "$package/bin/welter"; do
  # shellcheck disable=SC2016 # The loader expands $ORIGIN.
  patchelf --set-rpath '$ORIGIN:$ORIGIN/..' "$program"
done
wheel pack --dest-dir build/wheel "$package/.."
auditwheel repair --ldpaths "$tools/lib:/lib64:/usr/lib/$machine-linux-gnu:/usr/lib64" --plat "manylinux_2_28_$machine" \
  --only-plat --exclude libgomp.so.1 --wheel-dir dist build/wheel/*.whl
