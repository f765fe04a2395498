"""Imports run one way."""

import ast
import functools
import graphlib
from importlib.util import resolve_name
from pathlib import Path

import pytest

import emmy

LAYERS = [
    {"errors"},
    {"ir"},
    {"hardware"},
    {"settings"},
    {"lang", "passes", "backend"},
    {"cpu", "display"},
    {"runtime"},
    {"ops"},
    {"testing", "examples", "graph"},
    {"numerics"},
    {"torch"},
    {"bench", "evaluation", "generation", "serving"},
    {"selftest"},
    {"cli"},
]
HEIGHTS = {name: height for height, names in enumerate(LAYERS) for name in names}
FOLDERS = {  # from the lowest up
    "runtime": ["cuda", "arrays", "jit", "tuning"],
    "graph": ["ir", "library", "fusion", "writing"],
    "torch": ["lowering", "capture", "checkpoints"],
    "passes": ["numerics", "select", "layout", "pipeline", "sync", "cost"],
}
ROOT = Path(emmy.__file__).parent


def import_graph(root):
    """For each module, those of the package that it imports anywhere: in functions and for type checkers too."""
    paths = {".".join(path.relative_to(root.parent).with_suffix("").parts): path for path in root.rglob("*.py")}
    modules = {name.removesuffix(".__init__") for name in paths}
    graph = {}
    for name, path in paths.items():
        used = set()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                used |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
                used |= {it if (it := f"{source}.{alias.name}") in modules else source for alias in node.names}
        graph[name.removesuffix(".__init__")] = used & modules
    return graph


@functools.cache
def imports():
    return import_graph(ROOT)


def imported_by(package):
    members = [name for name in imports() if f"{name}.".startswith(f"{package}.")]
    assert members
    return {used for name in members for used in imports()[name]}


def cycle_in(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return None


@pytest.mark.parametrize("part", sorted(HEIGHTS))
def test_a_part_imports_only_from_below(part):
    used = {name.split(".")[1] for name in imported_by(f"emmy.{part}") - {"emmy"}} - {part}
    lowest = HEIGHTS["ops" if part in ("ops", "examples") else "errors"]  # those two know only the public names
    assert {name for name in used if not lowest <= HEIGHTS[name] < HEIGHTS[part]} == set()


@pytest.mark.parametrize(("part", "folder"), [(part, folder) for part in FOLDERS for folder in FOLDERS[part]])
def test_a_folder_imports_none_above_it(part, folder):
    above = tuple(f"emmy.{part}.{name}." for name in FOLDERS[part][FOLDERS[part].index(folder) + 1 :])
    assert {name for name in imported_by(f"emmy.{part}.{folder}") if f"{name}.".startswith(above)} == set()


@pytest.mark.parametrize("part", FOLDERS)
def test_every_folder_has_its_place(part):
    assert {path.parent.name for path in ROOT.glob(f"{part}/*/__init__.py")} == set(FOLDERS[part])


def test_no_imports_form_a_cycle():
    """`emmy` names the parts above the runtime but does not load them, so they may use its public names."""
    on_use = {f"emmy.{part}" for part, height in HEIGHTS.items() if height > HEIGHTS["runtime"]}
    assert cycle_in({**imports(), "emmy": imports()["emmy"] - on_use}) is None


@pytest.mark.parametrize(
    ("line", "is_cycle"),
    [
        ("from top import third", False),
        ("from top import first", True),
        ("from top import exported", True),
        ("def f():\n    import top.first", True),
        ("if TYPE_CHECKING:\n    from .first import exported", True),
    ],
)
def test_a_hidden_cycle_is_found(tmp_path, line, is_cycle):
    sources = {"__init__": "from top.first import exported", "first": "import top.second", "second": line, "third": ""}
    (tmp_path / "top").mkdir()
    for name, source in sources.items():
        (tmp_path / "top" / f"{name}.py").write_text(source)
    assert bool(cycle_in(import_graph(tmp_path / "top"))) == is_cycle
