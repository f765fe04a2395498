"""Every notebook runs from top to bottom, with no Jupyter, and draws something. It is stored with its outputs."""

import ast
import json
import linecache
import re
import sys
from pathlib import Path

import pytest

import emmy

FOLDER = Path(__file__).parent.parent / "tutorials"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda notebook: notebook.stem)
# An absolute path, a temporary file's name, or an object's address.
OF_ONE_MACHINE = re.compile(r"(?<![\w<./:])/[\w.-]+/[\w.-]+|\b[A-Z]:\\\w+|ipykernel_\d+|\b\d{6,}\.py| at 0x[0-9a-f]+")


def cells(notebook, kind):
    return [cell for cell in json.loads(notebook.read_text(encoding="utf-8"))["cells"] if cell["cell_type"] == kind]


def run_cell(source, name, namespace):
    """As a notebook does: its lines can be looked up, and a last expression is shown."""
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    module = ast.parse(source)
    last = module.body.pop() if isinstance(module.body[-1], ast.Expr) else None
    exec(compile(module, name, "exec"), namespace)
    value = last and eval(compile(ast.Expression(last.value), name, "eval"), namespace)
    if hasattr(value, "_repr_html_"):
        assert "<svg" in value._repr_html_()


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs a notebook, and returns the figures that it showed. They are saved, to be looked at after a run."""
    pytest.importorskip("matplotlib").use("agg")
    import matplotlib.pyplot as plt

    figures = []

    def show():
        figures.append(tmp_path / f"figure_{len(figures)}.png")
        plt.savefig(figures[-1], dpi=72)
        plt.close()

    def run_notebook(notebook):
        namespace = {"__name__": "__main__"}
        for number, cell in enumerate(cells(notebook, "code"), 1):
            try:
                run_cell("".join(cell["source"]), f"{notebook.stem}-cell-{number}", namespace)
            except ModuleNotFoundError as missing:
                if missing.name not in ("torch", "transformers"):
                    raise
                pytest.skip(f"this notebook needs {missing.name}")
            except OSError as error:
                if "huggingface.co" not in str(error):
                    raise
                pytest.skip("this notebook downloads a model")
        return figures

    monkeypatch.setattr(plt, "show", show)
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.chdir(tmp_path)
    yield run_notebook
    sys.modules.pop("common", None)  # so that each notebook starts with the same random numbers


@each_notebook
def test_runs_on_the_cpu(notebook, run, monkeypatch, capsys):
    monkeypatch.setenv("EMMY_DEVICE", "cpu")
    assert run(notebook)
    assert "Not measured" in capsys.readouterr().out


@pytest.mark.gpu
@each_notebook
def test_measures_on_a_gpu(notebook, run, capsys):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("timing needs a CUDA build of PyTorch")
    assert len(run(notebook)) >= 2
    printed = capsys.readouterr().out
    print(printed)
    assert "Not measured" not in printed
    assert "Not on this card" not in printed or not emmy.target().has("wgmma")


@each_notebook
def test_is_stored_with_clean_outputs(notebook):
    """`make notebooks` stores them."""
    code = cells(notebook, "code")
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    assert not any(cell["metadata"] for cell in code)  # where Jupyter keeps its timestamps
    assert "widgets" not in json.loads(notebook.read_text(encoding="utf-8"))["metadata"]
    outputs = [output for cell in code for output in cell["outputs"]]
    assert [output for output in outputs if output["output_type"] == "error" or output.get("name") == "stderr"] == []
    shown = [item for output in outputs for item in output.get("data", {"text/plain": output.get("text")}).items()]
    plots = ["".join(content) for kind, content in shown if kind == "image/png"]
    assert plots and max(map(len, plots)) < 40_000
    text = "\n".join("".join(content) for kind, content in shown if kind != "image/png")
    assert OF_ONE_MACHINE.findall(text) == []


@each_notebook
def test_holds_no_dead_links(notebook):
    prose = "".join(line for cell in cells(notebook, "markdown") for line in cell["source"])
    assert [link for link in re.findall(r"\]\(([^)#]+)", prose) if not (FOLDER / link).exists()] == []
