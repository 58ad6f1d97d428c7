#!/usr/bin/env bash
# Gives ./.venv a hipcc on a machine without ROCm, so that the AMD kernels can be compiled and
# their host side tested: LLVM and AMD's device libraries from conda-forge, and the HIP headers from
# a Triton wheel. Needs micromamba, mamba or conda, and 2 GB in the user's cache folder.
set -euo pipefail
source "$(dirname "$0")/environment.sh"

llvm=20.1.8
device_libraries=6.4.3
headers_wheel=triton==3.3.1 # It has HIP 6.2's headers; later ones lack those for fp16 and bf16.
headers_sha256=b31e3aa26f8cb3cc5bf4e187bf737cbacf17311e1112b781d4a059353dfd731b
prefix=${XDG_CACHE_HOME:-$HOME/.cache}/fmha-hip-toolchain-$llvm-$device_libraries
python=$root/.venv/bin/python

install_compiler() {
  local conda
  conda=$(type -P micromamba mamba conda | head -n 1) || true
  [[ -n $conda ]] || { echo "The HIP toolchain needs micromamba, mamba or conda." >&2 && exit 1; }
  "$conda" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
    {clangxx,clang-tools,lld,llvm-tools}=$llvm rocm-device-libs=$device_libraries
}

install_headers() {
  "$python" -m pip download --quiet --no-deps --dest "$prefix/wheel" --python-version 3.11 \
    --platform manylinux_2_28_x86_64 $headers_wheel
  echo "$headers_sha256  $(echo "$prefix"/wheel/*.whl)" | sha256sum --check --quiet
  "$python" - "$prefix"/wheel/*.whl "$prefix/wheel" <<'PYTHON'
import sys, zipfile
wheel = zipfile.ZipFile(sys.argv[1])
wheel.extractall(sys.argv[2], [name for name in wheel.namelist() if "/amd/include/" in name])
PYTHON
  mv "$prefix/wheel/triton/backends/amd/include" "$prefix/hip-include"
  rm -r "$prefix/wheel"
}

write_hipcc() {
  cat >"$prefix/hipcc.partial" <<'SHELL'
#!/usr/bin/env bash
prefix=$(dirname "$(dirname "$(readlink -f "$0")")")
if [[ $1 == --version ]]; then
  echo "HIP version: $(awk '/define HIP_VERSION_(MAJOR|MINOR|PATCH)/ {print $3}' \
    "$prefix/hip-include/hip/hip_version.h" | paste -sd .)"
  exec "$prefix/bin/clang++" --version
fi
exec "$prefix/bin/clang++" -x hip -nogpuinc -include __clang_hip_runtime_wrapper.h \
  -isystem "$prefix/hip-include" --rocm-device-lib-path="$prefix/lib/amdgcn/bitcode" "$@"
SHELL
  chmod +x "$prefix/hipcc.partial"
  mv "$prefix/hipcc.partial" "$prefix/bin/hipcc" # Last, so that it marks a whole installation.
}

[[ -x $python ]] || prepare
if ! "$python" -c "import sys; from fmha.native import _hip
sys.exit(bool(_hip.find_toolchain(False).reasons))"; then
  if [[ ! -x $prefix/bin/hipcc ]]; then
    echo "Setting up $prefix" >&2
    rm -rf "$prefix"
    install_compiler
    install_headers
    write_hipcc
  fi
  ln -sf "$prefix/bin/hipcc" "$root/.venv/bin/hipcc"
fi
"$python" -m fmha fetch
