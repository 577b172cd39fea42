"""Lists the kernels that spill registers or make a system call. Usage: machine_code.py FILE...

A file is a library, a program, an object or a cubin. Hopper's code is left out, since its speed has been measured. On
the other GPUs, these two faults are all that can be seen of a slow kernel without running it.
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path

HOPPER = 90


@dataclass(frozen=True)
class Kernel:
    architecture: int
    name: str
    spills: int
    """Instructions that store a register on the stack or load it back. An array on the stack is not a spill."""
    system_calls: tuple[str, ...]

    def faults(self) -> list[str]:
        spills = [f"has {self.spills} spill instructions"] if self.spills else []
        return spills + [f"calls {name}" for name in self.system_calls]


def kernels_in(file: Path) -> Iterator[Kernel]:
    # Some installations of the toolkit lack cuobjdump, and Triton always brings one.
    cuobjdump = distribution("triton").locate_file("triton/backends/nvidia/bin/cuobjdump")
    dump = subprocess.run([str(cuobjdump), "-elf", file], stdout=subprocess.PIPE, text=True, check=True).stdout
    for cubin in re.split("bit (?:ELF|elf):", dump)[1:]:  # Lower case is for CUDA 12's code before Blackwell.
        architecture = int(re.findall(r" sm=(\d+)", cubin.partition("\n")[0])[0])
        for section in cubin.split("\n.nv.info.")[1:]:
            name, _, facts = section.partition("\n.")[0].partition("\n")
            externs = re.findall(r"(\w+)\(0x", "".join(re.findall(r"externs:.*", facts)))
            yield Kernel(architecture, name, facts.count("SpillRefill"), tuple(externs))


def faults_of(kernels: list[Kernel]) -> list[str]:
    lines = "".join(
        f"sm_{kernel.architecture}: {kernel.name} {fault}\n"
        for kernel in kernels
        if kernel.architecture != HOPPER
        for fault in kernel.faults()
    )
    demangled = subprocess.run(["c++filt", "-p"], input=lines, capture_output=True, text=True, check=True)
    return demangled.stdout.splitlines()


def main() -> int:
    kernels = [kernel for name in sys.argv[1:] for kernel in kernels_in(Path(name))]
    if not kernels:
        sys.exit("Found no GPU machine code. Usage: machine_code.py FILE...")
    faults = faults_of(kernels)
    architectures = ", ".join(f"sm_{number}" for number in sorted({kernel.architecture for kernel in kernels}))
    print(*faults, f"{len(faults)} faults in {len(kernels)} kernels for {architectures}", sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
