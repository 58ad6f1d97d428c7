# Sourced by the other scripts: sets $root, and defines `prepare`, which makes and enters ./.venv.
# PYTHON names the interpreter to build on. If it has torch, the environment uses that torch.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

has_module() {
  "$1" -c "import importlib.util, sys; sys.exit(importlib.util.find_spec('$2') is None)"
}

create_environment() {
  local base=${PYTHON:-python3} site
  "$base" -m venv "$root/.venv"
  if has_module "$base" torch; then
    # A path file, unlike --system-site-packages, also reaches a torch in another environment.
    site=$("$root/.venv/bin/python" -c "import sysconfig; print(sysconfig.get_path('purelib'))")
    "$base" -c "import importlib.util, pathlib
print(pathlib.Path(importlib.util.find_spec('torch').origin).parents[1])" >"$site/base-torch.pth"
  fi
}

install_torch() {
  if command -v nvidia-smi >/dev/null && nvidia-smi -L >/dev/null 2>&1; then
    python -m pip install --quiet torch numpy # Without numpy, importing torch warns.
  elif [[ -e /dev/kfd ]]; then
    echo "For an AMD GPU, install torch's ROCm build into $root/.venv, then rerun." >&2
    exit 1
  else
    python -m pip install --quiet torch==2.13.0 numpy # The version that is tested without a GPU.
  fi
}

torch_pins_triton() {
  python -c "import importlib.metadata as m, sys
sys.exit(not any('triton' in requirement for requirement in m.requires('torch')))"
}

# prepare [EXTRA]: installs fmha with that extra, unless nothing has changed since the last time.
prepare() {
  [[ -x $root/.venv/bin/pip ]] || create_environment
  export PATH="$root/.venv/bin:$PATH"
  local stamp="$root/.venv/installed-${1:-base}" extra=${1:-} sources version
  sources=$(cat "$root/pyproject.toml" "$root/setup.py" "$root"/csrc/*.cpp | cksum)
  [[ -f $stamp && $(<"$stamp") == "$sources" ]] && return

  echo "Setting up $root/.venv" >&2
  has_module python torch || install_torch
  if [[ $extra == dev ]] && torch_pins_triton; then extra=test; fi
  # Pinning the torch that is present makes pip fail on a conflict instead of replacing it.
  version=$(python -c "import importlib.metadata as m; print(m.version('torch'))")
  python -m pip install --quiet "torch==$version" --editable "$root${extra:+[$extra]}"
  echo "$sources" >"$stamp"
}
