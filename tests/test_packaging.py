"""Emmy as a user gets it: installed away from the checkout, with only the packages that it declares.

Those are linked in from this environment, so that the tests need no network.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

import emmy

ROOT = Path(__file__).parents[1]
IMPORT_TIME = "import time; start = time.thread_time(); import emmy; print(time.thread_time() - start)"


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_"))}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def link_requirements(distribution, site):
    for requirement in map(Requirement, distribution.requires or ()):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            needed = metadata.distribution(requirement.name)
            for file in needed.files:
                link = site / file
                if ".." not in file.parts and not link.is_symlink():
                    link.parent.mkdir(parents=True, exist_ok=True)
                    link.symlink_to(file.locate())
            link_requirements(needed, site)


@pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links")
@pytest.mark.parametrize("origin", ["folder", "git"])
def test_an_installed_wheel_runs_the_readme_and_the_command(tmp_path, origin):
    versions = {found.name: found.version for found in metadata.distributions()}
    if "pip" not in versions or Version(versions.get("setuptools", "0")) < Version("70.1"):
        pytest.skip("needs pip, and setuptools 70.1 or later")
    source, environment = tmp_path / "source", tmp_path / "environment"
    shutil.copytree(ROOT / "emmy", source / "emmy", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    if origin == "git":
        if not shutil.which("git"):
            pytest.skip("needs git")
        git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
        for words in (["init"], ["add", "."], ["commit", "--message", "Everything"]):
            run(*git, *words, cwd=source)
    pip, offline = [sys.executable, "-m", "pip", "--disable-pip-version-check"], ["--no-deps", "--no-index"]
    url = f"git+{source.as_uri()}" if origin == "git" else source
    run(*pip, "wheel", *offline, "--no-build-isolation", "--no-cache-dir", url, cwd=tmp_path)
    shutil.rmtree(source)
    venv.create(environment, symlinks=True)
    python, site = environment / "bin" / "python", Path(sysconfig.get_path("purelib", "venv", {"base": environment}))
    run(*pip, "--python", python, "install", *offline, *tmp_path.glob("*.whl"), cwd=tmp_path)
    (installed,) = metadata.distributions(path=[str(site)])
    link_requirements(installed, site)

    assert installed.version == emmy.__version__ and (site / "emmy" / "py.typed").exists()
    assert {path.relative_to(ROOT) for path in ROOT.glob("emmy/**/*.py")} == {
        path.relative_to(site) for path in site.glob("emmy/**/*.py")
    }
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    assert f"{site}/emmy/__init__.py" in run(python, "-c", f"{example}\nprint(emmy.__file__)", cwd=tmp_path)
    assert "target  sm_" in run(environment / "bin" / "emmy", "info", cwd=tmp_path)
    # Processor time, and the best of three, since other tests share the machine.
    assert any(float(run(python, "-c", IMPORT_TIME, cwd=tmp_path)) < 0.3 for _ in range(3))


def test_importing_loads_nothing_heavy():
    loaded = set(run(sys.executable, "-c", "import sys, emmy; print(*sys.modules)", cwd=ROOT).split())
    assert "emmy.lang" in loaded
    assert not loaded & {"llvmlite", "cuda.bindings", "torch", "matplotlib", "emmy.passes", "emmy.ops"}


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("emmy.", {*emmy.__all__, "ops", "testing"}),
        ("emmy.ops.", {"matmul", "attention"}),
        ("emmy.zeros((8, 8), emmy.f32).", {"to", "sum", "max", "shape", "T"}),
        ("def body(x: emmy.Array, span: emmy.Span):\n    (x[span] * 2 + emmy.exp(x[span])).", {"to", "sum"}),
        ("emmy.kernel(len).compile().", {"explain", "ptx", "save"}),
    ],
)
def test_an_editor_completes(text, names, tmp_path, monkeypatch):
    jedi = pytest.importorskip("jedi")
    monkeypatch.setattr(jedi.settings, "cache_directory", tmp_path)
    script = jedi.Script(f"import emmy\n{text}", project=jedi.Project(ROOT), environment=jedi.InterpreterEnvironment())
    assert names <= {completion.name for completion in script.complete()}
