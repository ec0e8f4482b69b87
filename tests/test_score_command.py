import json
import math
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import log_softmax, softmax

from benchmarks import synthetic
from ensbench import deep_ensemble_equivalent, score_curve
from ensbench.store.log_rows import get_split_settings

MEMBERS, LABELS = synthetic.members(4, 120, 3)
TABLE = pd.DataFrame(MEMBERS[0].astype(float))
NAMED = TABLE.set_axis(["cat", "dog", "émeu"], axis=1)


@pytest.fixture(autouse=True)
def saved(own_folder):
    np.save("y.npy", LABELS)
    np.save("stack.npy", np.stack(MEMBERS))
    np.save("one.npy", MEMBERS[0])


def records(result):
    return pd.DataFrame(json.loads(result.out))


def assert_scores(result, members):
    pd.testing.assert_frame_equal(records(result), score_curve(members, LABELS), rtol=0, atol=1e-6)


def test_files_of_every_format_make_one_ensemble(run):
    np.savez(
        "b.npz",
        val_logits=MEMBERS[0][:9],
        val_labels=LABELS[:9],
        test_logits=MEMBERS[1],
        test_labels=LABELS,
        test_loss=np.ones(5),
    )
    torch.save({"logits": torch.tensor(MEMBERS[2]), "targets": torch.tensor(LABELS)}, "c.pt")
    np.savetxt("d.csv", np.exp(MEMBERS[3].astype(float)), delimiter=",")
    result = run("score one.npy b.npz c.pt d.csv --json")
    assert_scores(result, MEMBERS)
    assert "b.npz (test_logits): 1 member × 120 examples × 3 classes, read as logits" in result.err
    assert "d.csv: 1 member × 120 examples × 3 classes, read as probabilities" in result.err


def test_stacks_lists_and_keys(run):
    torch.save([torch.tensor(member) for member in MEMBERS], "list.pt")
    np.savez("two.npz", first=MEMBERS[0], second=MEMBERS[1], truth=LABELS)
    assert_scores(run("score stack.npy --labels y.npy --json"), MEMBERS)
    assert_scores(run("score list.pt --labels y.npy --json"), MEMBERS)
    assert_scores(run("score two.npz:second --labels two.npz:truth --json"), MEMBERS[1:2])


@pytest.mark.parametrize(
    "text",
    [
        TABLE.to_csv(),
        TABLE.to_csv(index=False),
        TABLE.to_csv(header=False),
        TABLE.to_csv(index=False, header=False, sep=" "),
        "\ufeff" + NAMED.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n") + ";;\r\n",
        "My model\n\n" + NAMED.to_csv(index=False, sep="\t"),
        NAMED.assign(file="a, b.png", image_id=range(500, 620)).to_csv(index=False),
        NAMED.assign(Label=LABELS).to_csv(index=False).replace(",", ", "),
    ],
    ids=["index", "numbered", "headless", "spaces", "spreadsheet", "title", "names", "labels"],
)
def test_tables_as_people_save_them(run, text):
    Path("p.csv").write_text(text)
    pd.Series(LABELS).to_csv("y.csv")
    assert_scores(run("score p.csv --json" + " --labels y.csv" * ("Label" not in text)), MEMBERS[:1])


def dee_rows(result):
    return records(result).query("metric == 'dee'")["value"].tolist()


def test_dee_against_predictions_has_a_band(run):
    result = run("score stack.npy --labels y.npy --baseline stack.npy --json")
    assert {"dee", "dee_low", "dee_high"} < set(records(result)["metric"])
    assert dee_rows(result)[-1] <= 4
    assert "DEE" in run("score one.npy --labels y.npy --baseline stack.npy").out


def test_a_named_score_is_an_ordinary_log_and_can_be_a_baseline(run):
    run("score stack.npy --labels y.npy --name deepens --dataset 007 --model NA")
    log = pd.read_csv("logs/007-NA-deepens-unnamed.csv")
    assert set(log["ensemble_method"]) == {"deepens", "deepens (ts)"}
    curve = log.query("ensemble_method == 'deepens (ts)' and metric == 'll'")["value"].to_numpy()
    found = dee_rows(run("score stack.npy --labels y.npy --baseline logs --dataset 007 --model NA --json"))
    assert found == pytest.approx([deep_ensemble_equivalent(value, curve) for value in curve])


def paper_log(model, method, *curves):
    rows = [
        ("CIFAR10", model, method + suffix, size, metric, value, "")
        for curve in curves
        for size, value in enumerate(curve, 1)
        for suffix in ("", " (ts)")
        for metric in ("ll", "acc_aac")
    ]
    return pd.DataFrame(rows, columns=["dataset", "model", "method", "n_samples", "metric", "value", "info"]).to_csv()


def test_the_papers_zip_of_logs_is_a_baseline(run, refuses):
    own = score_curve(MEMBERS[:1], LABELS).query("calibrated and metric == 'll'")["value"].item()
    with zipfile.ZipFile("logs.zip", "w") as archive:
        rising = [own - 1, own + 1]
        archive.writestr(
            "logs/a.cvs", paper_log("WideResNet28x10", "deepens", np.add(rising, 0.1), np.add(rising, -0.1))
        )
        archive.writestr("logs/b.csv", paper_log("WideResNet28x10do", "deepens", [0, 0]))
        archive.writestr("logs/c.csv", paper_log("WideResNet28x10", "KFACLaplace", [0, 0]))
        archive.writestr("logs/d.csv", paper_log("VGG16BN", "deepens", [-9, -8]))
        archive.writestr("__MACOSX/logs/._a.cvs", b"\0\5n_samples")
    command = "score one.npy --labels y.npy --baseline logs.zip"
    found = records(run(f"{command} --model WideResNet28x10do --json")).set_index("metric")["value"]
    assert [found["dee"], found["dee_high"]] == pytest.approx([1.5, 1.5 + 0.1 * math.sqrt(2) / 2])
    assert "> 2" in run(f"{command} --model VGG16BN").out
    assert "several baselines fit" in refuses(command)


def test_a_baseline_from_another_test_set_is_refused(run, refuses):
    np.save("other.npy", np.minimum(LABELS, 1))
    run("score stack.npy --labels other.npy --name deepens --dataset D --model M")
    assert "another test set" in refuses("score one.npy --labels y.npy --baseline logs")


class Bomb:
    def __reduce__(self):
        return Path.touch, (Path("exploded"),)


def test_bad_files_are_named_with_the_cause(refuses):
    np.save("nan.npy", np.where(np.arange(120)[:, None] == 7, np.nan, MEMBERS[0]))
    np.save("wide.npy", np.zeros((120, 5)))
    np.save("short.npy", LABELS[:100])
    np.save("from_one.npy", LABELS + 1)
    np.savez("two.npz", first=MEMBERS[0], second=MEMBERS[1])
    np.savez("ordered.npz", logits=MEMBERS[0], labels=LABELS)
    np.savez("shuffled.npz", logits=MEMBERS[0], labels=LABELS[::-1])
    np.save("objects.npy", np.array([Bomb()]))
    torch.save(Bomb(), "bomb.pt")
    Path("pickle.npy").write_bytes(pickle.dumps(Bomb()))
    Path("cut.npy").write_bytes(Path("one.npy").read_bytes()[:300])
    NAMED.assign(guess=LABELS).to_csv("extra.csv", index=False)
    NAMED.assign(sure=np.exp(NAMED).max(axis=1)).to_csv("sure.csv", index=False)
    np.exp(NAMED).assign(sure=np.exp(NAMED).max(axis=1)).to_csv("sum.csv", index=False)
    np.exp(NAMED[["cat"]]).assign(right=LABELS % 2).to_csv("binary.csv", index=False)
    Path("typo.csv").write_text("0.5,0.5\n0.1,O.9\n0.2,0.8\n")
    Path("hole.csv").write_text("0.5,0.5\n\n0.1,\n0.2,0.8\n")
    for arguments, words in {
        "gone.npy --labels y.npy": "gone.npy: no such file",
        "one.npy nan.npy --labels y.npy": "nan.npy: row 7 of the predictions holds NaN",
        "one.npy wide.npy --labels y.npy": "wide.npy: has shape [120, 5]",
        "one.npy --labels short.npy": "short.npy (for one.npy): there are 100 labels for 120",
        "one.npy --labels from_one.npy": "from_one.npy (for one.npy): label 3",
        "one.npy": "one.npy: holds no labels",
        "two.npz --labels y.npy": "two.npz: cannot tell which of first, second",
        "ordered.npz shuffled.npz": "shuffled.npz: its labels differ",
        "objects.npy --labels y.npy": "objects.npy: holds pickled code",
        "pickle.npy --labels y.npy": "pickle.npy: is damaged",
        "bomb.pt --labels y.npy": "bomb.pt: holds pickled code",
        "cut.npy --labels y.npy": "cut.npy: cannot be read",
        "extra.csv --labels y.npy": "extra.csv: the column 'guess' does not look like",
        "sure.csv --labels y.npy": "the column 'sure'",
        "sum.csv --labels y.npy": "the column 'sure'",
        "binary.csv --labels y.npy": "the column 'right'",
        "ordered.npz shuffled.npz --labels y.npy": "shuffled.npz: its labels differ",
        "typo.csv --labels y.npy": "typo.csv: line 2 has 'O.9'",
        "hole.csv --labels y.npy": "hole.csv: line 3 has an empty cell",
        "one.npy --labels y.npy --kind probs": "one.npy: row 0 of the predictions is not probabilities",
        "one.npy --labels y.npy --name m": "needs --dataset and --model",
        "one.npy --labels y.npy --name =1+1 --dataset D --model M": "--name '=1+1' must",
        "one.npy --labels y.npy --name m --dataset D --model M --fname a/../b": "no slash",
    }.items():
        assert words in refuses(f"score {arguments}")
    assert not Path("exploded").exists()


@pytest.fixture
def independent_networks():
    """Unlike MEMBERS', their calibrated ll rises with each network."""
    np.save("stack.npy", 2 * np.random.default_rng(0).normal(size=(4, 120, 3)) + 2 * np.eye(3)[LABELS])


@pytest.mark.usefixtures("independent_networks")
@pytest.mark.parametrize(("logged", "flags"), [("", "--splits 2"), ("", "--seed 3"), ("--splits 3 --seed 1", "")])
def test_dee_uses_the_baseline_logs_splits(run, logged, flags):
    command = "score stack.npy --labels y.npy --dataset D --model M --json"
    expected = records(run(f"{command} --name deepens {logged}"))
    result = run(f"{command} --baseline logs logs/ {flags}")
    pd.testing.assert_frame_equal(records(result)[: len(expected)], expected)
    assert dee_rows(result)[-1] == pytest.approx(4)


@pytest.mark.usefixtures("independent_networks")
def test_the_seed_of_an_eval_log_is_not_its_split_seed(run):
    command = "score stack.npy --labels y.npy --dataset D --model M --json"
    run(f"{command} --name deepens")
    Path("logs/D-M-deepens-unnamed.json").write_text(json.dumps({"seed": 7, "splits": 5}))
    assert dee_rows(run(f"{command} --baseline logs --seed 7 --name mine"))[-1] == pytest.approx(4)
    assert get_split_settings(json.loads(Path("logs/D-M-mine-unnamed.json").read_text())) == (5, 0)


def test_a_network_counts_once_in_a_deep_ensemble(run):
    TABLE.to_csv("copy.csv")
    command = "score stack.npy --labels y.npy --json"
    expected = run(f"{command} --baseline stack.npy").out
    assert run(f"{command} --baseline stack.npy ./stack.npy one.npy copy.csv stack.npy").out == expected
    assert_scores(run("score stack.npy one.npy --labels y.npy --json --name deepens --dataset D --model M"), MEMBERS)


def test_a_network_counts_once_in_any_form(run):
    np.save("log_probs.npy", log_softmax(MEMBERS[0], axis=1))
    np.savetxt("probs.csv", softmax(MEMBERS[1], axis=1), "%.4f")
    np.save("half.npy", MEMBERS[2].astype(np.float16))
    command = "score stack.npy --labels y.npy --json --baseline stack.npy"
    assert run(f"{command} log_probs.npy probs.csv half.npy").out == run(command).out


def test_confident_networks_are_not_copies(run):
    np.save("confident.npy", np.random.default_rng(0).normal(size=(2, 120, 3)) + 20 * np.eye(3)[LABELS])
    assert records(run("score confident.npy --labels y.npy --repeats 2 --json"))["n_samples"].max() == 2


def test_a_pooled_ensemble_is_extended_in_any_file_order(run):
    np.save("rest.npy", np.stack(MEMBERS[1:]))
    flags = "--labels y.npy --name deepens --dataset D --model M --repeats 2"
    run(f"score rest.npy {flags}")
    run(f"score one.npy rest.npy {flags}")
    (path,) = Path("logs").glob("*.json")
    assert list(json.loads(path.read_text())["members"].values()) == ["one.npy", *["rest.npy"] * 3]


def test_a_methods_file_counts_once_but_its_equal_samples_each_count(run):
    np.save("copy.npy", MEMBERS[0])
    assert_scores(run("score one.npy ./one.npy one.npy copy.npy --labels y.npy --json"), [MEMBERS[0]] * 2)


def test_a_log_identifies_its_members_by_content(run):
    TABLE.to_csv("copy.csv")
    run("score stack.npy copy.csv --labels y.npy --dataset D --model M --name", "mine ")
    digests = json.loads(Path("logs/D-M-mine-unnamed.json").read_text())["members"]
    assert (len(digests), len(set(digests)), digests[0]) == (5, 4, digests[-1])


@pytest.mark.parametrize("text_labels", [False, True])
def test_an_unknown_column_among_bare_class_names_is_never_scored_silently(text_labels, run, refuses):
    generator = np.random.default_rng(0)
    table = pd.DataFrame(generator.normal(size=(60, 3)), columns=["cat", "dog", "foo"])
    labels = generator.integers(2, size=60)
    labels = np.array(["cat", "dog"])[labels] if text_labels else labels
    table.assign(label=labels).to_csv("bare.csv", index=False)
    assert "none of the 60 labels is the class 'foo'" in refuses("score bare.csv")
    table.add_prefix("logit_").assign(label=labels).to_csv("prefixed.csv", index=False)
    assert "3 classes" in run("score prefixed.csv").err
