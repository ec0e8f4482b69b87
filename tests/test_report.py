import json
import re
import shutil
import subprocess
import zipfile
from dataclasses import replace
from html.parser import HTMLParser
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_rgb

from benchmarks import paper_logs
from benchmarks.dee_coverage import log_of as simulated_log
from benchmarks.synthetic import members
from ensbench import EnsbenchError, Report
from ensbench.report.costs import Axis, all_costs, options
from ensbench.report.markup import Table, latex_text
from ensbench.report.style import BUILT_IN, looks
from ensbench.store.logs import read_logs, write_log
from tests.helpers import ROOT, start
from tests.test_regress import frame

PANELS = (("CIFAR100", "WideResNet28x10"), ("ImageNet", "ResNet50"))
NAMES = ["=1+1", "<script>alert(1)</script>", r"a_b & 5% #1 $\x{^~", "[x](y)|*z*", "_β-é-中--", '@"q"']


@pytest.fixture(scope="module")
def paper(tmp_path_factory):
    paper_logs.write_zip(path := tmp_path_factory.mktemp("paper") / "logs.zip", PANELS, samples=24, repeats=3)
    return path


def write(path, *methods, dataset="D", model="M", slope=1.0):
    """A log in the paper's format: an ensemble of k has an `ll` of −slope / k."""
    rows = [
        (dataset, model, method + suffix, size, metric, value, "")
        for method in methods
        for size in (1, 2, 3)
        for suffix in ("", " (ts)")
        for metric, value in (("ll", -slope / size), ("acc", 0.9))
    ]
    Path(path).parent.mkdir(exist_ok=True)
    pd.DataFrame(rows, columns=["dataset", "model", "method", "n_samples", "metric", "value", "info"]).to_csv(path)


def data(report, name):
    (table,) = report.tables(name)
    return table.data.set_index("method")


def test_the_papers_tables_equal_their_closed_forms(paper):
    report, sizes = Report(paper, datasets="cifar100"), np.arange(1, 25)
    dee, error, ll = (data(report, name) for name in ("dee", "error", "ll"))
    for logged in paper_logs.WORTH:  # vi is BayesX there, and dropout WideResNet28x10do
        method, worth = logged.replace("KFACLaplace", "kfacl"), paper_logs.worth(logged, sizes)
        assert dee.loc[method, "dee"] == pytest.approx(np.interp(-1 / worth[-1], -1 / sizes, sizes))
        assert list(ll.loc[method, "samples"]) == [1, 5, 10, 24]
        assert list(ll.loc[method, "mean"]) == pytest.approx(-0.2 - 0.1 / worth[[0, 4, 9, 23]])
        assert list(error.loc[method, "mean"]) == pytest.approx(5.6 + 2 / worth[[0, 4, 9, 23]])
    assert (*set(ll["std"].round(9)), *set(error["std"].round(9))) == (paper_logs.STEP, 100 * paper_logs.STEP)
    band = np.interp(dee.loc["sse", "ll"] + np.array([-1, 1]) * paper_logs.STEP, -0.2 - 0.1 / sizes, sizes)
    assert list(dee.loc["sse", ["band_low", "band_high"]]) == pytest.approx(band)
    single = data(report, "augmentation").loc["onenet"]
    assert list(single[["ll", "ll_augmented", "dee", "dee_augmented"]]) == pytest.approx([-0.3, -0.28, 1, 1.4])
    cells = report.tables("dee")[0].cells.set_index("method")
    assert (cells.loc["deepens_augment", "DEE"], cells.loc["onenet", "error %"]) == ("> 24", "7.60 ± 0.02")


def test_dee_by_another_metric_and_against_the_augmented_ensemble(paper):
    keep = {"models": ["resnet50"], "methods": ["fge"]}
    by_ll, by_brier = (data(Report(paper, dee_metric=metric, **keep), "dee")["dee"] for metric in ("ll", "brier"))
    assert list(by_brier) == pytest.approx(list(by_ll))
    assert by_ll["fge_augment"] > by_ll["fge"] + 0.5
    assert list(data(Report(paper, augmented_baseline=True, **keep), "dee")["dee"]) == pytest.approx([by_ll["fge"]] * 2)
    assert "needs calibrated aurc" in Report(paper, dee_metric="aurc", **keep).summary()


def test_the_command_writes_every_form_without_torch(paper):
    script = "import sys; from ensbench.cli.main import main; print(main(sys.argv[1:]), 'torch' in sys.modules)"
    output = start("-c", script, "report", paper, "--metrics", "misclass_auroc@5", "--methods", "vi").communicate()[0]
    assert output.split()[-2:] == ["0", "False"]
    found = {path.name.removeprefix("ImageNet-ResNet50-") for path in Path("report").glob("ImageNet*")}
    tables = [
        f"{name}.{form}"
        for name in ("dee", "dee-by-samples", "error", "ll", "augmentation")
        for form in ("md", "tex", "csv")
    ]
    figures = [
        f"{name}.{form}" for name in ("dee", "calibration", "metric-misclass_auroc_5") for form in ("png", "pdf")
    ]
    assert found == {*tables, *figures}
    assert len(pd.read_csv("report/overview.csv")) == 4
    assert b"/Type3" not in Path("report/ImageNet-ResNet50-dee.pdf").read_bytes()
    page = Path("report/index.html").read_text()
    assert set(re.findall(r'(?:src|href)="(#|data:|.)', page)) == {"#", "data:"}
    assert page.count("<img") == 6


def test_a_method_looks_the_same_in_every_figure(paper):
    seen = {}
    for plot in Report(paper).figures("dee", "acc_aac", "calibration") + Report(
        paper, methods=["stochbn", "vi"]
    ).figures("ll"):
        (legend,) = plot.figure.legends
        for text, line in zip(legend.texts, legend.legend_handles, strict=True):
            if text.get_text() not in ("beyond the baseline", "below one network"):
                seen.setdefault(text.get_text(), set()).add((line.get_color(), line.get_marker()))
    assert [len(each) for each in seen.values()] == [1] * 10 == [1] * len(set.union(*seen.values()))
    assert len(set(looks(map(str, range(30))).values())) == len(BUILT_IN) + 30


@pytest.mark.parametrize("vision", ["protanopia", "deuteranopia"])
def test_colours_stay_apart_for_the_colour_blind(vision):
    """By the projections of Viénot, Brettel and Mollon 1999, in linear RGB."""
    red, blue = {"protanopia": (0.1124, 0.004), "deuteranopia": (0.2928, -0.0223)}[vision]
    projection = np.array([[red, 1 - red, 0], [red, 1 - red, 0], [blue, -blue, 1]])
    seen = [(projection @ np.power(to_rgb(colour), 2.2)).clip(0) ** (1 / 2.2) for colour, _ in BUILT_IN.values()]
    assert min(np.linalg.norm(first - second) for first, second in combinations(seen, 2)) > 0.1
    assert len({marker for _, marker in BUILT_IN.values()}) == len(BUILT_IN)


@pytest.fixture(scope="module")
def odd_names(tmp_path_factory):
    folder = tmp_path_factory.mktemp("odd")
    write(folder / "a.csv", "deepens", *NAMES, dataset="../<b>$D", model="=M_{")
    with pytest.warns(UserWarning, match="Glyph"):
        paths = Report(folder / "a.csv", metrics=["ll"]).write(folder / "out")
    assert {path.parent for path in paths} == {folder / "out"}
    return folder / "out"


def test_names_stay_text_in_the_page_and_in_csv(odd_names):
    parser, texts, tags = HTMLParser(), set(), set()
    parser.handle_data, parser.handle_starttag = texts.add, lambda tag, _: tags.add(tag)
    parser.feed((odd_names / "index.html").read_text())
    assert texts >= set(NAMES)
    assert not tags & {"script", "b"}
    methods = pd.read_csv(next(odd_names.glob("*-dee.csv")))["method"]
    assert set(methods) == {"deepens", "'=1+1", '\'@"q"', *NAMES[1:-1]}


def test_names_stay_text_in_latex_and_markdown():
    assert latex_text(NAMES[2]) == r"a\_b \& 5\% \#1 \$\textbackslash{}x\{\textasciicircum{}\textasciitilde{}"
    assert latex_text(NAMES[4]) == r"\_$\beta$-é-(U+4E2D)-{}-"
    assert latex_text("-0.5 ± 1 [1.0, > 9]") == r"$-$0.5 $\pm$ 1 {[}1.0, $>$ 9]"
    cells = pd.DataFrame({"method": [NAMES[3], "<b>_a_b"], "band": ["[1.0, > 9]", "-1"]})
    lines = Table("", "T", cells, cells).markdown().splitlines()
    assert lines[-2:] == [r"| \[x](y)\|\*z\* | [1.0, > 9] |", r"| \<b>\_a_b | -1 |"]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles(odd_names):
    result = subprocess.run(
        ["pdflatex", "-halt-on-error", "-draftmode", "tables.tex"], cwd=odd_names, capture_output=True
    )
    assert result.returncode == 0, result.stdout[-2000:]


def test_a_missing_baseline_says_what_to_run(run):
    write("logs/a.csv", "vi", model="BayesNet")
    result = run("report logs --metrics ll")
    assert "no deepens log of D Net; run `ensbench eval deepens` on networks from `ensbench train" in result.err
    assert "ensbench eval deepens" in Path("report/index.html").read_text()
    assert sorted(path.name for path in Path("report").glob("*.png")) == ["D-Net-calibration.png", "D-Net-ll.png"]
    write("other/b.csv", "deepens", model="Net")
    assert data(Report("logs", baseline="other"), "dee")["dee"].to_dict() == {"vi": 3}
    write("logs/c.csv", "vi_augment", model="BayesNet")
    plain, augmented = Report(["logs", "other"], augmented_baseline=True).tables("dee")
    assert (list(plain.data["dee"]), "eval deepens --aug_test`" in augmented.title) == ([3, 3], True)
    write("other/d.csv", "deepens_augment", model="Net", slope=2 / 3)
    alone = Report("logs/c.csv", baseline="other/d.csv", augmented_baseline=True)
    assert list(data(alone, "dee")["dee"]) == pytest.approx([2])


def test_logs_of_other_fnames_and_folders_are_never_averaged():
    write("logs/D-M-deepens-a.csv", "deepens")
    write("logs/D-M-sse-a.csv", "sse", slope=1.5)
    write("logs/D-M-sse-b.cvs", "sse", slope=3)
    shutil.make_archive("copy", "zip", "logs")
    expected = {"deepens": 3, "sse (a)": 2, "sse (b)": 1}
    assert data(Report(["logs", "copy.zip", "logs/D-M-sse-a.csv"]), "dee")["dee"].to_dict() == pytest.approx(expected)
    write("more/D-M-deepens-a.csv", "deepens", slope=1.5)
    write("more/D-M-sse-a.csv", "sse", slope=1.5)
    tables = {table.title.partition(":")[0]: table for table in Report(["logs", "more"]).tables("dee")}
    assert [list(tables[f"D M (a in {folder})"].cells["DEE"]) for folder in ("logs", "more")] == [
        ["3.0", "2.0"],
        ["3.0"] * 2,
    ]
    assert "several baselines fit" in tables["D M (no baseline)"].title
    write("more/D-M-sse-a.cvs", "sse", slope=2)
    with pytest.raises(EnsbenchError, match="differ, yet are the same log"):
        Report("more")


def test_augmentation_is_not_credited_with_another_recipe():
    for method, tag in (("sse", "long"), ("sse_augment", "trial"), ("fge", "same"), ("fge_augment", "same")):
        write(f"logs/D-M-{method}-a.csv", method)
        Path(f"logs/D-M-{method}-a.json").write_text(json.dumps({"recipe_id": tag, "tag": tag}))
    assert list(data(Report("logs"), "augmentation").index) == ["fge"]
    assert list(data(Report("logs"), "dee").index) == ["sse (long)", "fge", "sse_augment (trial)", "fge_augment"]


def test_scored_predictions_get_the_dee_of_score_and_an_interval(run):
    stack, labels = members(7, 300, 4)
    np.savez("base.npz", logits=stack[:5], labels=labels)
    np.savez("mine.npz", logits=stack[5:], labels=labels)
    records = json.loads(run("score mine.npz --baseline base.npz --name mine --dataset D --model M --json").out)
    assert "`ensbench score FILES --name deepens --repeats 5`" in Report("logs").tables("dee")[0].title
    run("score base.npz --name deepens --repeats 5 --dataset D --model M")
    (table,) = Report("logs").tables("dee")
    assert table.data["dee"][1] == pytest.approx([each["value"] for each in records if each["metric"] == "dee"][-1])
    assert (table.cells["95% interval"][1][-2:], "assumed to vary no more" in table.note) == ("]*", True)
    assert "±" not in table.cells["calibrated ll"][0]  # five orders of all five networks are one ensemble


def test_uneven_repeats_and_a_temperature_at_its_bound_are_told():
    labels, members = (
        np.arange(100) % 2,
        [("run", np.eye(2)[np.arange(100) % 2] * scale) for scale in (-200, -300, -400)],
    )
    with pytest.warns(UserWarning, match="bound"):
        log = simulated_log("sse", [members, members[:2]], labels)
    write_log(Path("logs"), replace(log, details=log.details | {"seed": 0}))
    report = Report("logs")
    assert re.search(r"fewer repeats.*: sse\. † Its temperature hit a bound", report.tables("ll")[0].note)
    assert len(report.figures("reliability")) == 1


def test_the_papers_files_without_an_fname_are_repeats():
    for name, slope in (("first", 1), ("second", 2), ("copy", 2)):
        write(f"logs/{name}.cvs", "deepens", slope=slope)
    assert list(data(Report("logs"), "ll").iloc[0]) == pytest.approx([1, -1.5, 0.5**0.5, 2])


def test_a_report_among_the_logs_is_not_read_as_one(run):
    write("logs/a.csv", "deepens")
    command = "report logs --out logs/report --metrics ll"
    assert run(command).out == run(command).out


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "name at least one log"),
        ("gone.csv", "gone.csv: no such file"),
        ("empty", "holds no logs"),
        ("broken.zip", "cannot be read as a zip"),
        ("a.csv --methods depens", "Did you mean deepens?"),
        ("a.csv --metrics f1", "unknown metric"),
        ("a.csv --compare deepens swag", "unknown method 'swag'"),
        ("half.csv", "row 0 has '0.5' for n_samples"),
    ],
)
def test_bad_input_gets_one_line(flags, words, refuses):
    write("a.csv", "deepens")
    Path("empty").mkdir()
    Path("broken.zip").write_text("no")
    pd.read_csv("a.csv").assign(n_samples=0.5).to_csv("half.csv")
    assert words in refuses(f"report {flags}")
    assert not Path("report").exists()


def test_logs_of_earlier_releases_and_of_regression(run):
    old = Report(ROOT / "tests" / "format_1")
    assert len(old.tables("dee")[0].data) == 5
    assert not old.tables("verdicts", "cost")
    frame().to_csv("houses.csv", index=False)
    records = json.loads(run("regress houses.csv --target price --method deepens pbp --splits 2 --steps 20 --json").out)
    table = data(report := Report("logs"), "dee")
    for record in records:
        assert list(table.loc[record["method"], ["error", "ll"]]) == pytest.approx([record["rmse"], record["ll"]])
        assert table.loc[record["method"], "dee"] == pytest.approx(record["dee"] or np.inf)
    assert [plot.name.rpartition("-")[2] for plot in report.figures()] == ["dee", "ll", "rmse"]


@pytest.fixture
def evaluated(checkpoints, run):
    run(
        "train fge --dataset toy.npz --model ConvNet --epochs 4 --cycles 2 --parent_tag",
        checkpoints[0].name.split("-")[2],
    )
    run("train batchens --dataset toy.npz --model ConvNet --epochs 1")
    for method in ("deepens", "onenet", "dropout", "fge", "batchens", "deepens --aug_test"):
        run(f"eval {method} --dataset toy.npz --n_samples 4")


def test_costs_intervals_and_diagrams_need_only_the_logs(evaluated, run):
    shutil.rmtree(".megacache")
    with zipfile.ZipFile(shutil.make_archive("logs", "zip", "logs")) as archive:
        report = Report(archive.filename, cost="counts")
        joint = data(report, "training-budget-augmented")
    assert joint["epochs"].is_monotonic_increasing
    assert list(joint["dee"]) == sorted(joint["dee"])
    (comparison,) = report.comparisons
    spent = all_costs(comparison)
    epochs = {entry.label: list(table["epochs"]) for entry, table in spent.items() if not entry.augmented}
    assert epochs == {
        "deepens": [6, 12, 18],
        "onenet": [6] * 4,
        "dropout": [6] * 4,
        "fge": [6, 8, 10],
        "batchens": [4] * 4,
    }
    assert data(report, "cost").drop("deepens_augment")["passes"].to_dict() == {
        "deepens": 3,
        "onenet": 1,
        "dropout": 4,
        "fge": 3,
        "batchens": 4,
    }
    (log,) = read_logs(Path("logs/toy-ConvNet-deepens-unnamed.csv"))
    seconds = sum(each["training_cost"]["seconds"] for each in log.details["checkpoints"].values())
    assert data(report, "cost").loc["deepens", "training_seconds"] == pytest.approx(seconds)

    for column in ("epochs", "passes"):
        table = options(comparison, spent, comparison.entries, Axis(column, ""))
        for row in table.itertuples():
            rivals = table[
                (table["cost"] <= row.cost) & (table["score"] > row.score - 1e-6) & (table.index < row.Index)
            ]
            assert row.best == rivals.empty
            assert table[table["best"] & (table["cost"] <= row.cost)]["score"].max() >= row.score - 1e-6

    dee = data(report, "dee").drop("deepens")
    assert ((dee["interval_low"] <= dee["dee"]) & (dee["dee"] <= dee["interval_high"])).all()
    assert "batchens at 4 is worse than deepens at 3" in run("report logs --compare batchens deepens").out
    assert "onenet at 4 cannot be told from onenet at 4" in report.compare("onenet", "onenet")
    verdicts = data(report, "verdicts").set_index("against", append=True)
    assert verdicts.loc[("fge", "dropout"), "low"] == pytest.approx(-verdicts.loc[("dropout", "fge"), "high"])
    assert len(report.figures("reliability", "risk-coverage", "training-cost", "inference-cost")) == 4

    # Seconds from two devices cannot be compared; and a JSON file beside the wrong log is not believed.
    sidecar = Path("logs/toy-ConvNet-batchens-unnamed.json")
    assert "Budgets are seconds on" in Report("logs").tables("training-budget")[0].note
    sidecar.write_text(re.sub(r'"device": "[^"]*"', '"device": "other"', sidecar.read_text()))
    assert "Budgets are epochs" in Report("logs").tables("training-budget")[0].note
    shutil.copy("logs/toy-ConvNet-dropout-unnamed.json", sidecar)
    assert "does not match the CSV file: batchens" in Report("logs").compare("batchens", "fge")
    assert "do not give this cost: batchens" in Report("logs").tables("inference-budget")[0].note
