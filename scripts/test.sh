#!/usr/bin/env bash
# Sets up ./.venv if needed, then runs the linters and the tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
prepare dev
# Without a HIP toolchain the tests of the AMD kernels skip. With this set they run, or fail.
if [[ ${FMHA_REQUIRE_HIP:-} == 1 ]]; then "$root/scripts/hip_toolchain.sh"; fi
cd "$root"

ruff check .
ruff format --check .
lint-imports --no-cache --no-logo
find csrc -type f \( -name '*.cu' -o -name '*.cuh' -o -name '*.cpp' -o -name '*.h' -o -name '*.hpp' \) \
  -exec clang-format --dry-run --Werror {} +
# There is a process for each core, and OpenMP's threads slow to a crawl when they share one.
export OMP_NUM_THREADS=1 MKL_NUM_THREADS=1
mypy & # Beside the tests, since it takes minutes on one core.
type_check=$!
python -m pytest --numprocesses auto --maxprocesses 16 --dist worksteal "$@"
wait $type_check
