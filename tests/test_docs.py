"""Every Python block in the manual runs, and every link leads somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


@pytest.fixture(autouse=True)
def on_the_cpu_in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("EMMY_DEVICE", "cpu")
    monkeypatch.chdir(tmp_path)


def run_page(page):
    """Runs the blocks in order in one namespace, each at its own line number so that a failure points at the page."""
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        try:
            exec(compile(source, str(page), "exec"), namespace)
        except ModuleNotFoundError as missing:
            if missing.name != "torch":
                raise
            pytest.skip("the rest of this page needs PyTorch")
    return namespace


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_runs(page):
    run_page(page)


def test_the_architecture_page_quotes_real_ir():
    page = ROOT / "docs/architecture.md"
    compiled = run_page(page)["compiled"]
    listings = re.findall(r"^```llvm\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    for listing, after in zip(listings, ("fold_chunks", "place_barriers", "lower"), strict=True):
        printed = iter(unnumbered_lines(compiled.ir(after=after)))
        assert [line for line in unnumbered_lines(listing) if line != "..." and line not in printed] == []


def test_the_graph_page_quotes_a_real_kernel():
    page = ROOT / "docs/graphs.md"
    (listing,) = re.findall(r"^```text\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    assert listing in run_page(page)["graph"].source


def unnumbered_lines(ir):
    return [re.sub(r"%\d+", "%", line.strip()) for line in ir.splitlines()]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_named_source_files_exist(page):
    paths = re.findall(r"`((?:emmy|tests)/[\w/]+(?:\.py)?)`", page.read_text(encoding="utf-8"))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_a_wrong_block_fails_at_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("Text.\n```python\nx = 1\n```\n\n```python\nassert x == 2\n```\n")
    with pytest.raises(AssertionError) as failure:
        run_page(page)
    assert failure.traceback[-1].lineno + 1 == 7


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []
