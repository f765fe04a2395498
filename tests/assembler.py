"""Assembles PTX with the `ptxas` of the nvidia-cuda-nvcc wheel, and finds what would make a kernel slow."""

import functools
import re
import subprocess
import tempfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import pytest

# ptxas succeeds after each of these, and only mentions it in passing.
_WARNINGS = {
    "spill": r"\b[1-9]\d* bytes spill",
    "stack frame": r"\b[1-9]\d* bytes stack frame",
    "serialised wgmma": r"Potential Performance Loss|is injected",
    "ignored setmaxnreg": r"setmaxnreg.*ignored",
}


@dataclass(frozen=True)
class Assembled:
    ptx: str
    log: str
    cubin: bytes

    @property
    def registers(self):
        return int(re.search(r"Used (\d+) registers", self.log)[1])

    def sass(self):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "kernel.cubin")
            path.write_bytes(self.cubin)
            return _run(_tool("nvidia-cuda-nvdisasm", "nvdisasm"), "--print-code", path)

    def faults(self):
        """Maps each kind of fault that the kernel has to the evidence for it."""
        found = {
            kind: line.strip()
            for kind, pattern in _WARNINGS.items()
            for line in self.log.splitlines()
            if re.search(pattern, line)
        }
        if local := re.search(r"^[ \t]*\.local\b.*", self.ptx, re.MULTILINE):
            found["local memory"] = local[0].strip()
        if call := re.search(rb"__cuda_syscall\w*", self.cubin):
            found["system call"] = call[0].decode()
        return found


def assemble(ptx, *flags):
    """Assembles for the PTX's own `.target`. Fails the test, with the log, if ptxas refuses."""
    arch = re.search(r"^\s*\.target\s+(\w+)", ptx, re.MULTILINE)[1]
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        log = _run(_tool("nvidia-cuda-nvcc", "ptxas"), "--verbose", f"--gpu-name={arch}", *flags, "-o", cubin, source)
        return Assembled(ptx, log, cubin.read_bytes())


@functools.cache
def _tool(wheel, name):
    try:
        files = metadata.files(wheel)
    except metadata.PackageNotFoundError:
        pytest.skip(f"{name} comes with the {wheel} wheel, which is not installed")
    return next(file.locate() for file in files if file.stem == name and file.parent.name == "bin")


def _run(*command):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout
    return done.stdout
