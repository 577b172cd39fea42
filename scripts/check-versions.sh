#!/usr/bin/env bash
# Runs the Python tests against one end of the ranges in python/welter/_versions.py, in an environment of its own.
# Usage: check-versions.sh lowest|newest [PYTEST_ARGUMENT]...
set -euo pipefail
cd "$(dirname "$0")/.."
end=$1
shift
case $end in
  lowest) form='{0}=={1}' others=() ;;
  newest) form='{0}>={1},<{2}' others=(torchao) ;;  # Its releases need a recent PyTorch.
  *) echo "check-versions.sh: the first argument is lowest or newest, not $end" >&2; exit 2 ;;
esac
bin=build/versions/$end/bin

test -x "$bin/python" || .venv/bin/python -m venv --without-pip "$bin/.."
mapfile -t wanted < <(.venv/bin/python -c "
from runpy import run_path
for name, ends in run_path('python/welter/_versions.py')['RANGES'].items():
    if name != 'vllm': print('$form'.format(name, *ends))")
.venv/bin/uv pip install --quiet --system-certs --upgrade --python "$bin/python" "${wanted[@]}" \
  "${others[@]}" sentence-transformers joblib pytest matplotlib xxhash zstandard --editable . -C wheel.cmake=false
.venv/bin/uv pip list --quiet --python "$bin/python" | grep -E '^(torch|transformers|accelerate|diffusers|peft) '
"$bin/python" -m pytest "${@:-python/tests}"
