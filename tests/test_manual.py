"""The manual's examples, the notebook and the helpers run as written."""

import re
import subprocess
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest
import torch
from nbclient import NotebookClient

from tests.helpers import ROOT, environment, final, into, save_logit_folder, save_logits
from tests.test_regress import frame


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_the_python_example_of_scoring(capsys):
    exec(blocks("scoring.md", "python")[0], {})
    assert 1 < float(capsys.readouterr().out.split()[-1]) < 5


def test_the_examples_of_calibration(run, capsys):
    exec(blocks("calibration.md", "python")[0], {})
    before, after = map(float, capsys.readouterr().out.split())
    assert after < before / 2
    np.save("new.npy", save_logits()["test_logits"])
    save_logit_folder("cifar10", "densenet-121", classes=10)
    for line in "".join(blocks("calibration.md", "bash")).splitlines():
        run(line.removeprefix("ensbench ").partition("#")[0])
    assert np.load(next(Path("calibrated").iterdir())).shape == (400, 4)


def test_the_examples_of_estimators_and_regression(run):
    names = {}
    torch.manual_seed(0)
    exec(blocks("estimators.md", "python")[0], names)
    assert (names["probabilities"].argmax(1) == names["labels"][400:]).float().mean() > 0.8
    for name in ("houses", "new"):
        frame().to_csv(f"{name}.csv", index=False)
    for line in blocks("regression.md", "bash")[0].splitlines():
        run(line.removeprefix("ensbench "), "--steps", 50)
    assert len(Path("prices.csv").read_text().splitlines()) == 201


def test_the_notebook_of_estimators(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.read(ROOT / "notebooks" / "estimators.ipynb", as_version=4)
    notebook.cells[1].source = notebook.cells[1].source.replace("EPOCHS = 2000", "EPOCHS = 20")
    NotebookClient(notebook).execute()
    assert "image/png" in notebook.cells[3].outputs[-1].data


def test_the_examples_of_own_methods(run):
    for source in blocks("own-methods.md", "python"):
        Path(source.splitlines()[0].removeprefix("# ")).write_text(source)
    run("train regular --dataset Digits --model ConvNet --epochs 12")
    for line in "".join(blocks("own-methods.md", "bash")).splitlines():
        run(line.removeprefix("ensbench "))
    assert {path.name for path in Path(".megacache").glob("logits_*")} == {
        "logits_Digits-ConvNet-noise-10-1.npy",
        "logits_Digits-ConvNet-cycles-2-1.npy",
        "logits_Digits-ConvNet-deepens-1-1.npy",
        "logits_Digits-ConvNet-multiswag_augment-4-1.npy",
        "logits_Digits-ConvNet-multiswag_augment-4-2.npy",
    }
    assert len(Path("multiswag.py").read_text().splitlines()) < 40
    scores, costs = (pd.read_csv(f"report/Digits-ConvNet-{name}.csv", index_col=0) for name in ("dee", "cost"))
    assert scores.loc["multiswag_augment", "error"] < 10
    assert (scores.loc["multiswag_augment", "dee"] >= 1, costs.loc["multiswag_augment", "epochs"]) == (True, 24)
    # The same members on one rank, from nothing.
    run("eval multiswag.py:MultiSwag --dataset Digits --n_samples 4 --aug_test --devices cpu", *into("alone").split())
    name = "Digits-ConvNet-multiswag_augment-4-2"
    np.testing.assert_allclose(final(name, "alone"), final(name), atol=1e-4)


def test_the_examples_of_studies(run):
    Path("first.toml").write_text("\n".join(blocks("studies.md", "toml") + blocks("clusters.md", "toml")))
    results = [
        run(line.removeprefix("ensbench ").partition("#")[0]) for line in blocks("studies.md", "bash")[0].splitlines()
    ]
    assert "16 jobs, 16 done" in results[-1].out
    assert Path("reports/first/Digits-ConvNet-dee.png").exists()


@pytest.mark.parametrize(("model", "status", "members"), [("ConvNet", 0, 3), ("Nothing", 1, 0)])
def test_training_on_several_gpus_at_once(model, status, members, checkpoints):
    flags = f"0,1 --dataset toy.npz --arch {model} --epochs 1 --members 3 --models_dir new".split()
    result = subprocess.run(["bash", ROOT / "utils" / "train_on_gpus.sh", *flags], env=environment())
    assert (result.returncode, len(list(Path("new").glob("*.pt")))) == (status, members)


def test_every_link_leads_to_a_file_and_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
        return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (name or page.name)
            assert target.exists(), (page, name)
            assert not anchor or anchor in anchors(target), (page, name, anchor)
