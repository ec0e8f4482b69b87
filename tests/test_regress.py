"""`ensbench regress`, its scores and its tables."""

import json
from math import log
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from ensbench import EnsbenchError
from ensbench.data.features import Features
from ensbench.pipeline.regression.methods import METHODS, fit_and_predict
from ensbench.scoring.regression import interval, regression_curve, standard_splits
from ensbench.store.logs import read_logs

QUICK = "regress t.csv --target price --splits 2 --steps 200 --hidden 10"


def frame(count=200, seed=0):
    generator = np.random.default_rng(seed)
    size, kind = generator.uniform(1, 5, count).round(3), generator.choice(["flat", "None", "town house"], count)
    price = (100 * size + 80 * (kind == "flat") + generator.normal(0, 10, count)).round(2)
    return pd.DataFrame({"size": size, "kind": kind, "2024": generator.integers(9, size=count), "price": price})


def records(result):
    return {record["method"]: record for record in json.loads(result.out)}


def test_scores_equal_those_of_the_mixtures_density_and_quantiles():
    generator = np.random.default_rng(0)
    means, variances, y = generator.normal(size=(3, 50)), generator.uniform(0.01, 1, (3, 50)), generator.normal(size=50)
    members, (low, high) = stats.norm(means, variances**0.5), interval(means, variances)
    np.testing.assert_allclose(
        [members.cdf(end).mean(0) for end in (low, high)], [[0.025] * 50, [0.975] * 50], atol=1e-7
    )
    curve = regression_curve(means, variances, y).set_index(["metric", "n_samples"])["value"]
    for size in (1, 2, 3):
        assert curve["ll", size] == pytest.approx(np.log(members.pdf(y)[:size].mean(0)).mean())
        assert curve["rmse", size] == pytest.approx(np.mean((means[:size].mean(0) - y) ** 2) ** 0.5)
    assert (curve["picp", 3], curve["mpiw", 3]) == (np.mean((low < y) & (y < high)), np.mean(high - low))
    np.testing.assert_allclose(
        interval(np.full((1, 1), 1e9), np.full((1, 1), 4.0))[:, 0] - 1e9, [-3.92, 3.92], atol=1e-3
    )


def test_the_standard_splits():
    generator = np.random.RandomState(1)
    for train, test in standard_splits(308, 3):
        assert (len(train), [*train, *test]) == (277, generator.permutation(308).tolist())


def test_every_method_is_scored_logged_and_measured_against_the_deep_ensemble(run):
    frame().to_csv("t.csv", index=False)
    found = records(run(f"{QUICK} --steps 400 --json --method {' '.join(METHODS)}"))
    logs = {each.method: each for each in read_logs(Path("logs"))}
    assert set(found) == set(logs) == {"pbp", "vi", "renyi", "laplace", "batchens", "anchored", "deepens"}
    baseline = logs["deepens"].curves.query("metric == 'll'").groupby("n_samples")["value"].mean()
    for name, record in found.items():
        assert (record["rmse"] < 25, record["picp"] > 0.8, 20 < record["mpiw"] < 200) == (True,) * 3, record
        ll = logs[name].curves.query(f"metric == 'll' and n_samples == {record['n_samples']}")["value"]
        assert (record["ll"], record["ll_se"]) == pytest.approx((ll.mean(), ll.sem()))
        assert (record["dee"] is None) == (record["ll"] > baseline.max() + 1e-6)
    assert (len(baseline), found["pbp"]["n_samples"], logs["pbp"].name) == (10, 1, "t-MLP10-pbp-price")
    assert "no DEE" not in run(f"{QUICK} --steps 400").err
    assert all("no DEE" in run(f"{QUICK} {other}").err for other in ("--steps 5", "--steps 400 --splits 1"))


@pytest.mark.parametrize("method", METHODS)
def test_targets_times_ten_lower_ll_by_ln_ten_and_a_constant_column_is_harmless(method, run):
    scores = []
    for factor in (1, 10):
        frame().assign(price=lambda rows, factor=factor: factor * rows["price"], one=1).to_csv("t.csv", index=False)
        scores.append(records(run(f"{QUICK} --splits 1 --steps 30 --json --method {method}"))[method])
    assert (scores[0]["ll"] - log(10), 10 * scores[0]["rmse"]) == pytest.approx(
        (scores[1]["ll"], scores[1]["rmse"]), 1e-3
    )


@pytest.mark.parametrize("method", METHODS)
def test_the_defaults_do_not_overfit_a_small_noisy_table(method):
    x = np.random.default_rng(0).normal(size=(1150, 9))
    y = x[:, 0] + x[:, 8]
    curve = regression_curve(*fit_and_predict(method, x[:150, :8], y[:150], x[150:, :8], 50, 3000, 0), y[150:])
    rmse, ll, picp, _ = curve["value"].iloc[-4:]
    assert (rmse < 1.2, ll > -1.65, picp > 0.88) == (True,) * 3  # the best there is: 1, -1.42 and 0.95


@pytest.mark.parametrize(
    "save",
    [
        lambda rows: "\ufeff" + rows.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n"),
        lambda rows: "Prices\n\n" + rows.to_csv(sep="\t").replace("\n", "\n\n", 7),
        lambda rows: rows.iloc[:, ::-1].rename(columns=str.upper).to_csv(index=False, quoting=1) + ",,,\n",
        lambda rows: rows.assign(kind=rows["kind"].mask(rows.index % 2 == 0, rows["kind"].str.upper() + " ")).to_csv(),
    ],
)
def test_tables_as_people_save_them(save):
    frame().to_csv("clean.csv", index=False)
    Path("other.csv").write_text(save(frame()))
    clean, other = (Features.read(Path(f"{name}.csv"), "Price", (), ()) for name in ("clean", "other"))
    assert clean.x.shape == (200, 5)
    np.testing.assert_array_equal(np.c_[clean.x, clean.y], np.c_[other.x, other.y])


def test_no_row_is_dropped_or_shifted():
    notes = ["# 4 Elm St", "a;b|c", "two\nlines", "price"] * 50
    frame().assign(note=notes).set_index("note").to_csv("t.csv")
    assert Features.read(Path("t.csv"), "price", (), ()).x.shape == (200, 9)
    frame()[["size", "price"]].rename(columns={"size": "floor area"}).to_csv("t.csv")
    table = Features.read(Path("t.csv"), "price", (), ())
    for text in ("floor area\n1,5\n2\n\n", "Floor area,z\n1.5,7,\n2,8,", 'z;floor area\n"a";7;1,5\n"b";8;2'):
        Path("new.csv").write_text(text)
        assert (table.read_new(Path("new.csv"))[0].tolist(), table.read_new(Path("new.csv"))[1]) == (
            [[1.5], [2]],
            [2, 3],
        )
    Path("new.csv").write_text('floor area\n1\n""\n3\n')
    with pytest.raises(EnsbenchError, match="first on line 3"):
        table.read_new(Path("new.csv"))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"a;price\n" + b"0,5;4.984\n1,5;972\n" * 10, "a fraction or thousands"),
        (b"a\tprice\n" + b"1\t1,650\n2\t694\n" * 10, "a fraction or thousands"),
        (("a,price\n" + "Mü,1\nMö,2\n" * 10).encode("cp1252"), "not UTF-8"),
        (b"a,price\n" + b"1,2\n2,3,4\n" * 10, "line 3 has a cell under no heading"),
    ],
)
def test_ambiguous_files_are_refused(content, words, refuses):
    Path("t.csv").write_bytes(content)
    assert words in refuses(QUICK)


def test_new_rows_are_matched_by_name(run):
    frame().assign(code=["7", *(f"A{row}" for row in range(199))]).to_csv("t.csv", index=False)
    new = frame(100, seed=1)
    new.iloc[:, ::-1].rename(columns=str.title).assign(Price=[None, "soon", *[1] * 98]).to_csv("new.csv", sep=";")
    command = "regress t.csv --target price --drop CODE --categorical 2024 --predict new.csv"
    assert "2024 (9), kind (3)" in run(command).err
    found = pd.read_csv("new-predictions.csv")
    assert (found["row"].tolist(), (found["mean"] - new["price"]).std() < 20) == ([*range(1, 101)], True)
    assert new["price"].between(found["lower"], found["upper"]).mean() > 0.9
    new[:1].to_csv("new.csv", index=False)
    run(f"{command} --out one.csv")
    pd.testing.assert_frame_equal(pd.read_csv("one.csv"), found[:1])


@pytest.mark.parametrize(
    ("change", "flags", "words"),
    [
        (lambda rows: rows.mask(rows == rows["size"][3]), "", "'size' lacks 1 of its values, first on line 5"),
        (lambda rows: rows.assign(kind=rows["kind"].replace("flat", "")), "", "'kind' lacks"),
        (lambda rows: rows.assign(name=[f"n{row}" for row in range(200)]), "", "200 different texts"),
        (lambda rows: rows.assign(price=["1,234", *rows["price"][1:]]), "", "a fraction or thousands"),
        (lambda rows: rows.assign(size=["big", *rows["size"][1:]]), "", "line 2 has 'big'"),
        (lambda rows: rows.assign(size=np.inf), "", "line 2 has 'inf'"),
        (lambda rows: rows.assign(size=["$1", "$2"] * 100), "", "--categorical or --drop"),
        (lambda rows: rows.assign(kind=["a", "#DIV/0!"] * 100), "", "lacks 100 of its values"),
        (lambda rows: rows.assign(price=3), "", "is constant"),
        (lambda rows: rows.assign(SIZE=3), "", "two columns named"),
        (lambda rows: rows[:9], "", "needs 20 rows"),
        (lambda rows: rows, "--target prize", "Did you mean price?"),
        (lambda rows: rows, "--target kind", "for 'kind', and no plain number"),
        (lambda rows: rows, "--method pbb", "Did you mean pbp?"),
        (lambda rows: rows, "--predict new.csv --out t.csv", "other than the two tables"),
        (lambda rows: rows.assign(age=rows["size"]), "--predict new.csv", "new.csv: has no column 'age'"),
        (
            lambda rows: rows[rows["kind"] != "flat"],
            "--predict new.csv",
            "'flat' for 'kind', which no training row has",
        ),
    ],
)
def test_bad_tables_get_one_line(change, flags, words, refuses):
    change(frame()).to_csv("t.csv", index=False)
    frame().to_csv("new.csv", index=False)
    assert words in refuses(f"{QUICK} {flags}")


def test_details_identify_the_table_apart_from_the_split_count(run):
    frame().to_csv("t.csv", index=False)
    for name, flags in {"a": "", "b": "--splits 1", "c": "--categorical 2024"}.items():
        run(f"{QUICK} --method laplace --steps 2 --fname {name} {flags}")
    first, fewer_splits, other_inputs = (log.details["table"] for log in read_logs(Path("logs")))
    assert first == fewer_splits != other_inputs


def test_predictions_never_replace_other_results(run, refuses):
    frame().to_csv("t.csv", index=False)
    frame(3).to_csv("new.csv", index=False)
    command = f"{QUICK} --method laplace --steps 2 --predict new.csv"
    run(command)
    first = Path("new-predictions.csv").read_text()
    assert run(command).out.split()[-1] == "new-predictions.csv"
    second = Path(run(f"{command} --seed 1").out.split()[-1]).read_text()
    assert Path("new-predictions.csv").read_text() == first != second
    run(f"{command} --seed 1 --out new-predictions.csv")
    assert Path("new-predictions.csv").read_text() == second
    assert {path.read_text() for path in Path().glob("new-predictions-*.csv")} == {first, second}
    Path("notes.csv").write_text("a,b\n")
    assert "not a file of predictions" in refuses(f"{command} --out notes.csv")
