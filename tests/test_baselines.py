"""Which baseline a log gets, and what each table says of the comparison."""

import json
from copy import deepcopy
from dataclasses import replace
from functools import cache
from itertools import permutations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from benchmarks.dee_coverage import log_of
from ensbench import EnsbenchError, Report
from ensbench.report import marks
from ensbench.report.baselines import baseline_in_folder, choose_baseline
from ensbench.report.entries import compute_final_dee
from ensbench.report.markup import latex_text
from ensbench.report.printed import format_curve, get_curve_records
from ensbench.scoring.orders import distinct_orders
from ensbench.store.logs import Log, read_logs, write_log

LOGS, EXAMPLE_COUNT, CLASS_COUNT = Path("logs"), 1200, 5
LABELS = np.arange(EXAMPLE_COUNT) % CLASS_COUNT
CAVEAT = "12 test images were trained on."


def make_logits(seed, separation=2.5):
    """One network's, with noise that all networks share and noise of its own."""
    shared, own = (np.random.default_rng(each).normal(size=(EXAMPLE_COUNT, CLASS_COUNT)) for each in (0, seed + 1))
    return 2 * (shared + 0.6 * own + separation * np.eye(CLASS_COUNT)[LABELS])


@cache
def score_networks(seeds, separation, repeat_count):
    networks = [(str(seed), make_logits(seed, separation)) for seed in seeds]
    orders = distinct_orders(len(networks), len(networks), repeat_count, seed=0)
    return log_of("", [[networks[index] for index in order] for order in orders], LABELS)


def make_log(method, seeds, *, separation=2.5, repeat_count=1, fname="unnamed", **details):
    log = score_networks(tuple(seeds), separation, repeat_count)
    members = [f"{seed} {separation}" for seed in seeds]
    details = deepcopy(log.details) | {"seed": 0, "splits": 2, "members": members} | details
    return replace(log, method=method, fname=fname, details=details)


def make_baseline(**details):
    return make_log("deepens", range(5), repeat_count=5, **details)


def write_logs(*logs, directory=LOGS):
    return [read_logs(write_log(directory, log))[0] for log in logs]


def get_cells(report, name="dee"):
    (table,) = report.tables(name)
    return table.cells.set_index("method")


def convert_to_old_scoring(log, folds_at_bound=0):
    for record in log.details["repeats"]:
        del record["scoring_version"]
        record["folds_at_bound"] = folds_at_bound
    return log


@pytest.mark.parametrize("trial_fname", ["unnamed", "quick"])
@pytest.mark.parametrize("full_fname", ["unnamed", "full"])
@pytest.mark.parametrize("step", [1, -1])
def test_a_trial_run_never_displaces_a_larger_baseline(trial_fname, full_fname, step):
    trial = make_log("deepens", range(2), fname=trial_fname, seed=1)
    method = make_log("mine", range(10, 13), fname=trial_fname)
    write_logs(*[make_baseline(fname=full_fname), trial][::step], method)
    baseline = baseline_in_folder(method, LOGS)
    assert baseline.curves["n_samples"].max() == 5
    assert f"DEE against {baseline.name}\n" in format_curve(method, baseline)
    (table,) = Report(LOGS).tables("dee")
    assert sorted(zip(table.data["samples"], table.data["baseline_size"], strict=True)) == [(2, 5), (3, 5), (5, 5)]
    assert table.data["method"].is_unique
    assert f"against {baseline.name} (5 networks)" in table.note


def test_equally_large_baselines_are_chosen_regardless_of_order():
    good, bad = make_baseline(tag="good"), make_baseline(tag="bad", separation=2.0)
    for index, order in enumerate(permutations([good, bad])):
        write_logs(*order, directory=(directory := Path(str(index))))
        assert baseline_in_folder(make_log("mine", [10]), directory).details["tag"] == "good"
        assert baseline_in_folder(make_log("mine", [0], separation=2.0), directory).details["tag"] == "bad"
        assert len(Report(directory).tables("dee")) == 2


@pytest.mark.parametrize("fname", ["unnamed", "quick"])
@pytest.mark.parametrize("recipe_ids", [("long", "brief"), (None, None)])
def test_more_networks_of_a_brief_recipe_never_displace_the_baseline(recipe_ids, fname):
    trained = make_baseline(recipe_id=recipe_ids[0])
    brief = make_log("deepens", range(6), separation=1.0, repeat_count=5, recipe_id=recipe_ids[1], fname=fname)
    for candidates in permutations([trained, brief]):
        assert choose_baseline(make_log("mine", [10], training="swag"), candidates) is trained


def test_the_baselines_own_networks_never_get_the_weak_baseline_mark():
    baseline, best = make_baseline(), make_log("mine", [0], separation=4.0)
    assert marks.WEAK_BASELINE in format_curve(best, baseline)
    baseline.details["members"] += best.details["members"]
    assert marks.WEAK_BASELINE not in format_curve(best, baseline)


def test_an_explicit_fname_keeps_its_own_smaller_baseline_of_other_networks():
    own = make_log("deepens", range(20, 22), fname="small")
    assert choose_baseline(make_log("mine", [10], fname="small"), [make_baseline(), own]) is own


@pytest.mark.parametrize("baseline_test_sets", [("noise", "blur"), (None,), ()])
def test_test_sets_of_one_name_stand_apart(baseline_test_sets):
    write_logs(*(make_baseline(test_data=name) for name in baseline_test_sets))
    write_logs(*(make_log("mine", [10], test_data=name, test_source=f"{name}/1.npz") for name in ("blur", "noise")))
    tables = [table for table in Report(LOGS).tables("dee") if "mine" in set(table.data["method"])]
    assert sorted(("blur/1.npz" in table.title, "noise/1.npz" in table.title) for table in tables) == [
        (False, True),
        (True, False),
    ]
    assert len({table.name for table in tables}) == 2


def test_size_does_not_choose_among_test_sets():
    baselines = write_logs(make_baseline(test_data="noise"), make_log("deepens", range(2), test_data="blur"))
    with pytest.raises(EnsbenchError, match="several baselines fit"):
        choose_baseline(make_log("mine", [10]), baselines)


@pytest.mark.parametrize("details", [{"splits": 3}, {"seed": 1, "files": ["mine.npy"]}])
def test_a_baseline_with_other_splits_is_not_paired(details):
    method, full, matching = make_log("mine", [10], **details), make_baseline(), make_log("deepens", [0], **details)
    with pytest.raises(EnsbenchError, match=r"other cross-validation splits \(--splits 2 --seed 0, not"):
        choose_baseline(method, [full])
    assert choose_baseline(method, [full, matching]) is matching
    assert choose_baseline(make_log("mine", [10], seed=1), [full]) is full  # eval's seed does not move its splits


def test_experiments_of_one_method_are_paired_with_augmentation_by_their_settings():
    settings = [{"method_options": {"scale": scale}, "separation": scale} for scale in (2.0, 2.5)]
    write_logs(*(make_log("kfacl", [10], **each) for each in settings))
    write_logs(*(make_log("kfacl_augment", [10], **each) for each in reversed(settings)))
    (table,) = Report(LOGS).tables("augmentation")
    assert list(table.data["method"]) == ["kfacl (scale=2.0)", "kfacl (scale=2.5)"]
    assert list(table.data["ll"]) == list(table.data["ll_augmented"])


def test_a_method_far_worse_than_one_network_is_below_one_everywhere():
    baseline, bad, _ = write_logs(make_baseline(), make_log("bad", [10], separation=1.5), make_log("single", [11]))
    report = Report(LOGS)
    assert list(get_cells(report).loc["bad", ["DEE", "band", "95% interval"]]) == ["< 1", "< 1", "< 1*"]
    assert get_cells(report, "dee-by-samples").loc["bad", "1"] == "< 1"
    assert get_cells(report, "verdicts")["DEE"].to_dict() == {"deepens": "", "single *": "", "bad *": "< 1"}
    data = report.tables("dee")[0].data.set_index("method")
    assert list(data.loc["bad", ["dee", "band_high", "interval_high"]]) == [0, 0, 0]
    assert data.loc["single", "dee"] >= 1
    assert "(DEE < 1): bad." in report.compare("single", "bad")
    assert format_curve(bad, baseline).endswith("< 1\n")
    assert [record["value"] for record in get_curve_records(bad, baseline) if record["metric"] == "dee"] == [0]
    (plot,) = report.figures("dee")
    axes = plot.figure.axes[0]
    assert axes.get_ylim()[0] < min(min(line.get_ydata()) for line in axes.lines) < 1
    assert "below one network" in [text.get_text() for text in plot.figure.legends[0].texts]


@pytest.mark.parametrize("repeat_count", [1, 2, 5])
def test_a_network_like_the_baselines_is_neither_below_one_nor_marked(repeat_count):
    baseline = make_log("deepens", range(5), repeat_count=repeat_count)
    for seed in range(10, 20):
        text = format_curve(make_log("single", [seed]), baseline)
        assert "<" not in text
        assert "†" not in text


def test_a_regression_method_is_below_one_only_beyond_its_paired_noise():
    def make_regression_log(*curves):
        rows = [
            (size, metric, False, ll + offset, repeat)
            for repeat, (curve, offset) in enumerate(zip(curves, (0, -3, 3), strict=True), 1)
            for size, ll in enumerate(curve, 1)
            for metric in ("ll", "rmse")
        ]
        table = pd.DataFrame(rows, columns=["n_samples", "metric", "calibrated", "value", "repeat"])
        return Log("table", "MLP", "", "y", table)

    baseline = make_regression_log(*[[-1, -0.9]] * 3)
    assert compute_final_dee(make_regression_log([-1.3], [-1.4], [-1.2]), baseline) == 0
    assert compute_final_dee(make_regression_log([-2.3], [-0.6], [-1.0]), baseline) == 1
    assert compute_final_dee(make_regression_log(*[[-0.95]] * 3), baseline) == pytest.approx(1.5)


def assert_marked_everywhere(method, baseline, footnote):
    """In the printed table, in JSON, and in every form of each table that has the method's DEE or verdict."""
    printed = format_curve(method, baseline).splitlines()
    assert (printed[-2][-1], printed[-1]) == ("†", f"† {footnote}")
    assert {
        tuple(record["caveats"]) for record in get_curve_records(method, baseline) if "dee" in record["metric"]
    } == {(footnote,)}
    report = Report(LOGS)
    for table in report.tables("dee", "dee-by-samples", "verdicts"):
        (line,) = (line for line in table.footnotes if line.partition(" ")[2] == footnote)
        (row,) = (row for row in table.cells.to_numpy().tolist() if any(cell.startswith("mine") for cell in row))
        assert any(cell.endswith(f" {line[0]}") for cell in row)
        assert line in table.markdown()
        assert footnote.partition("'")[0] in table._repr_html_()
        assert f"{{\\footnotesize {latex_text(line)}}}" in table.latex()
        assert all(footnote in text for text in table.data.query("method == 'mine'")["caveats"])
    assert footnote in report.compare("mine", "deepens")
    assert footnote in report.figures("dee")[0].note


def test_a_weak_baseline_is_marked():
    baseline, method = write_logs(make_baseline(), make_log("mine", [10], separation=3.2))
    assert_marked_everywhere(method, baseline, marks.WEAK_BASELINE)
    write_logs(make_log("mine_augment", [11, 12]), make_log("other", [11, 12]))
    cells = get_cells(Report(LOGS))["DEE"]
    assert [label for label, cell in cells.items() if "†" in cell] == ["mine", "mine_augment"]


def test_a_weak_baseline_is_marked_however_much_its_networks_vary():
    baseline = make_baseline()
    is_outlier = baseline.curves.eval("n_samples == 1 and repeat == 1")
    baseline = replace(baseline, curves=baseline.curves.assign(value=baseline.curves["value"] - 0.5 * is_outlier))
    assert f"> 5 †\n† {marks.WEAK_BASELINE}" in format_curve(make_log("mine", [10], separation=3.2), baseline)


def test_a_caveat_of_the_method_follows_all_its_figures():
    caveats = {"trained_on_test_images": CAVEAT}
    baseline, method = write_logs(make_baseline(), make_log("mine", [10, 11], caveats=caveats))
    assert_marked_everywhere(method, baseline, CAVEAT)
    assert format_curve(method).endswith(f"† {CAVEAT}\n")
    assert all(record["caveats"] == [CAVEAT] for record in get_curve_records(method))
    write_logs(make_log("mine_augment", [10, 11]), replace(make_baseline(), dataset="Other"))
    tables = [table for table in Report(LOGS).tables() if not table.name.startswith("Other")]
    assert len(tables) == 7
    for table in tables:
        assert f"† {CAVEAT}" in table.note
        assert CAVEAT in table.csv()
        assert table.cells.map(lambda cell: "†" in cell).any(axis=1).sum() == 1


def test_a_caveat_of_the_baseline_follows_each_dee():
    baseline, method = write_logs(make_baseline(caveats={"model_code_changed": CAVEAT}), make_log("mine", [10, 11]))
    assert_marked_everywhere(method, baseline, f"Baseline: {CAVEAT}")
    assert f"Baseline: {CAVEAT}" in Report(LOGS, methods=["mine"]).summary().replace("\n", " ")


def test_old_scoring_is_marked_only_beside_current_scoring():
    (baseline,) = write_logs(convert_to_old_scoring(make_baseline()))
    assert not any(table.footnotes for table in Report(LOGS).tables())
    (method,) = write_logs(make_log("mine", [10, 11]))
    assert_marked_everywhere(method, baseline, f"Baseline: {marks.OLD_SCORING}")
    assert get_cells(Report(LOGS), "ll")["1"].str.endswith("†").to_dict() == {"deepens": True, "mine": False}
    assert marks.OLD_SCORING in Report(LOGS).figures("ece")[0].note


def test_old_scoring_is_marked_across_the_overview():
    write_logs(convert_to_old_scoring(make_baseline()), replace(make_baseline(), dataset="Other"))
    assert get_cells(Report(LOGS), "overview").loc["deepens"].to_dict() == {
        "Other Net": "5.0",
        "Simulated Net": "5.0 †",
    }


@pytest.mark.parametrize("has_details", [True, False])
def test_a_baseline_whose_old_temperature_overfitted_is_marked(has_details):
    log = convert_to_old_scoring(make_baseline(), folds_at_bound=3)
    if not has_details:
        is_spoiled = log.curves.eval("calibrated and metric == 'll' and n_samples == 5")
        log = replace(log, curves=log.curves.assign(value=log.curves["value"] - is_spoiled), details={"seed": 0})
    baseline, method = write_logs(log, convert_to_old_scoring(make_log("mine", [10, 11])))
    assert format_curve(method, baseline).endswith(f"† Baseline: {marks.OVERFITTED_TEMPERATURE}\n")


def test_score_prints_marks_and_a_dee_below_one(run):
    np.savez("baseline.npz", logits=[make_logits(seed) for seed in range(3)], labels=LABELS)
    for name, separation in (("bad", 1.5), ("strong", 3.2)):
        np.savez(f"{name}.npz", logits=make_logits(10, separation), labels=LABELS)
    assert run("score bad.npz --baseline baseline.npz").out.rstrip().endswith("< 1")
    assert f"> 3 †\n† {marks.WEAK_BASELINE}" in run("score strong.npz --baseline baseline.npz").out
    record = json.loads(run("score strong.npz --baseline baseline.npz --json").out)[-1]
    assert (record["value"], record["caveats"]) == (None, [marks.WEAK_BASELINE])
