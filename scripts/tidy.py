"""Runs clang-tidy on every C and C++ file of ours in a build, in parallel. Usage: tidy.py BUILD [FILE...]

CUDA files are left to nvcc's warnings, since a distribution's clang cannot parse a current toolkit's headers. The
layouts' host-and-device headers are checked through the CPU code that includes them.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def our_sources(build: Path) -> list[Path]:
    commands = json.loads((build / "compile_commands.json").read_text())
    files = {Path(command["file"]).resolve() for command in commands}
    return sorted(
        file
        for file in files
        if file.suffix in (".c", ".cpp") and file.is_relative_to(ROOT) and "site-packages" not in file.parts
    )


def passes(build: Path, source: Path) -> bool:
    command = ["clang-tidy", "--quiet", "-p", build, "--extra-arg=-Wno-unknown-warning-option", source]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout + result.stderr, flush=True)
    return result.returncode == 0


def main() -> int:
    build = Path(sys.argv[1])
    sources = [Path(name) for name in sys.argv[2:]] or our_sources(build)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        clean = sum(pool.map(lambda source: passes(build, source), sources))
    print(f"clang-tidy: {clean} of {len(sources)} files are clean")
    return 0 if clean == len(sources) else 1


if __name__ == "__main__":
    sys.exit(main())
