"""The notebooks and the pages that rest on the tracked logs."""

import shutil
import tomllib
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from ensbench import Report
from tests.helpers import ROOT
from tests.test_manual import blocks


@pytest.mark.parametrize("name", ["tables", "plots", "dee"])
def test_a_notebook_shows_what_it_gives_on_the_tracked_logs(name, monkeypatch):
    def shown(notebook):
        outputs = [output.data for cell in notebook.cells for output in cell.get("outputs", ()) if "data" in output]
        return [(sorted(data), data["text/plain"]) for data in outputs]

    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
    saved = shown(notebook)
    assert notebook.cells[0].source.startswith("LOGS = ")
    NotebookClient(notebook, resources={"metadata": {"path": ROOT / "notebooks"}}).execute()
    assert shown(notebook) == saved
    assert len(saved) > 3


def test_the_results_page_holds_the_tables_of_the_tracked_logs(run):
    page, folder = (ROOT / "docs" / "results.md").read_text(), ROOT / "logs" / "cifar10-10k"
    for table in Report(folder, cost="counts").tables("dee", "training-budget"):
        rows = [line for line in table.markdown().splitlines() if line.startswith("|")]
        assert "\n".join(rows) in page
    # The study as a user repeats it differs in its data alone.
    ours, theirs = tomllib.loads((folder / "study.toml").read_text()), tomllib.loads(blocks("results.md", "toml")[0])
    assert (theirs["train"].pop("train_size"), theirs | {"datasets": ours["datasets"]}) == (10_000, ours)
    Path("results.toml").write_text(blocks("results.md", "toml")[0])
    assert "39 jobs" in run("study results.toml --dry_run").out


def test_the_examples_of_reports(run):
    shutil.copytree(ROOT / "logs", "logs")
    exec(blocks("reports.md", "python")[0], {})
    assert Path("dee.pdf").read_bytes().startswith(b"%PDF")
    assert "swag at 20" in run("report logs --compare swag onenet").out
