#!/bin/sh
# Installs a wheel or a git URL into a new environment outside the checkout, and runs the main job from there.
# Usage: check-install.sh REQUIREMENT, from the root of a checkout whose .venv has PyTorch.
set -eu

libraries=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
.venv/bin/python -m venv "$work/env"
cd "$work"

# Borrowing the checkout's libraries stands for a PyTorch that was there first. Its own welter is not borrowed.
ours=$(env/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
mkdir borrowed
find "$libraries" -mindepth 1 -maxdepth 1 ! -iname '*welter*' -exec ln -s -t borrowed {} +
echo "$work/borrowed" >"$ours/borrowed.pth"
env/bin/pip install --quiet --disable-pip-version-check "$1"
env/bin/pip install --quiet --disable-pip-version-check --no-index 'welter[torch]'
test ! -e "$ours/torch" || { echo "installing Welter installed another PyTorch" >&2; exit 1; }
test -f "$ours/welter/py.typed"
test -f "$ours/welter/_core.pyi"

# From here on there is no compiler.
run() { PATH="$work/env/bin" welter "$@"; }
run pack HuggingFaceTB/SmolLM2-135M-Instruct bundle
run verify bundle
run generate bundle --prompt "What is the capital of France?" --max-new-tokens 12 | tee answer
grep -q Paris answer
echo "$1 installs and runs"
