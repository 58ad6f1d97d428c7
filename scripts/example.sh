#!/usr/bin/env bash
# Sets up ./.venv if needed and trains the example GPT. Arguments go to the example: try --help.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
prepare
exec python "$root/examples/train_gpt.py" "$@"
