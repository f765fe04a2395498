"""`make test-versions`: the tests that depend on a version, on each Python and on the lowest admitted packages."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable

import nox
from packaging.requirements import Requirement

PROJECT = nox.project.load_toml("pyproject.toml")["project"]
EXTRAS = PROJECT["optional-dependencies"]
PYTHONS = ["3.11", "3.12", "3.13", "3.14", "3.15"]
assert PROJECT["requires-python"] == f">={PYTHONS[0]}"

TOOLS = ["pytest", "pytest-xdist", "hypothesis", "ml_dtypes"]
# All that reads Python's frames and bytecode, or calls NumPy, LLVM or the driver in a way of its own.
CORE_TESTS = ["tests/runtime", "tests/lang", "tests/cpu", "tests/ops/test_split_k.py", "tests/test_docs.py"]

nox.options.reuse_venv = "yes"
nox.options.error_on_missing_interpreters = True


def on_python(version: str, name: str) -> Callable[[Callable[[nox.Session], None]], object]:
    """A session on the interpreter that is on PATH, or else on one that micromamba or uv fetches."""
    found = shutil.which(f"python{version}")
    if found and subprocess.run([found, "-c", ""], capture_output=True).returncode == 0:  # pyenv's shim may not run
        backend, parameters = "venv", []
    elif shutil.which("micromamba"):
        backend, parameters = "micromamba", ["--quiet", "--override-channels", "--channel=conda-forge"]
    elif shutil.which("uv"):
        backend, parameters = "uv", []
    else:
        missing = f"Python {version} is not on PATH. Install it, or install micromamba or uv, which can fetch it"
        return lambda _: nox.session(lambda session: session.error(missing), python=False, name=name)
    return nox.session(python=version, name=name, venv_backend=backend, venv_params=parameters)


def lowest(requirements: list[str], *names: str) -> list[str]:
    """Pins each of these, or those that are named, to its lower bound."""
    pins = []
    for requirement in map(Requirement, requirements):
        if (not names or requirement.name in names) and (not requirement.marker or requirement.marker.evaluate()):
            (bound,) = (clause.version for clause in requirement.specifier if clause.operator == ">=")
            pins.append(f"{requirement.name}=={bound}")
    return pins


def pytest(session: nox.Session, *arguments: str) -> None:
    options = ["--quiet", "--numprocesses=auto", "--maxprocesses=8", "--dist=worksteal", "--devices=cpu,cuda"]
    session.run("python", "-m", "pytest", *options, *arguments)


def test_core(session: nox.Session, requirements: list[str]) -> None:
    if sys.platform == "linux" and not shutil.which("cc"):
        session.error("The fake driver needs a C compiler, `cc`. Without it the driver's tests would be skipped.")
    session.install("--upgrade", "--editable", ".", *requirements, *TOOLS)
    pytest(session, *CORE_TESTS, *session.posargs)
    session.run("python", "-m", "emmy", "demo", env={"EMMY_DEVICE": "cpu"}, silent=True)
    session.run("python", "-m", "emmy", "selftest", "--device=sim", silent=True)


def test_pytorch(session: nox.Session, requirements: list[str], *tests: str) -> None:
    session.install("--editable", ".[torch,test-torch]", *requirements, *TOOLS)
    session.run(
        "python", "-c", "import compressed_tensors, gguf, peft, torch, transformers"
    )  # or their tests would be skipped
    pytest(session, "tests/pytorch", *tests, *session.posargs)


for version in PYTHONS:

    @on_python(version, f"python-{version}")
    def newest(session: nox.Session) -> None:
        """The newest NumPy, llvmlite and cuda-bindings."""
        test_core(session, PROJECT["dependencies"])


@on_python(PYTHONS[0], "lowest-core")
def lowest_core(session: nox.Session) -> None:
    """The lowest NumPy, llvmlite and cuda-bindings."""
    test_core(session, lowest(PROJECT["dependencies"]))


@on_python(PYTHONS[0], "lowest-transformers")
def lowest_transformers(session: nox.Session) -> None:
    """The lowest transformers, on the PyTorch of `make test`."""
    test_pytorch(session, [*lowest(EXTRAS["torch"], "transformers"), os.environ.get("TORCH", "torch")])


@on_python(PYTHONS[0], "lowest-torch")
def lowest_torch(session: nox.Session) -> None:
    """The lowest PyTorch and transformers. On Linux that is a download of several GB."""
    test_pytorch(session, lowest(EXTRAS["torch"], "torch", "transformers"), "tests/runtime")


@on_python(PYTHONS[0], "harness")
def harness(session: nox.Session) -> None:
    """lm-evaluation-harness, which brings too many packages for `make test`."""
    session.install("--editable", ".[torch,harness]", os.environ.get("TORCH", "torch"), *TOOLS)
    session.run("python", "-c", "import lm_eval")  # or its test would be skipped
    session.run("python", "-m", "pytest", "--quiet", "tests/pytorch/test_harness.py")
