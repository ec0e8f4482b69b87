"""What must hold for any input, tried on seeded random ones: of scoring, and of each reader."""

import csv
import io
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file
from scipy.special import log_softmax, softmax

from benchmarks import plain_scoring
from ensbench import EnsbenchError, compute_metrics, deep_ensemble_equivalent, fit_temperature, score_curve
from ensbench.data.catalog import open_dataset
from ensbench.data.features import Features
from ensbench.data.predictions import read_predictions
from ensbench.options.study import StatusOptions
from ensbench.scoring import threads
from ensbench.store.checkpoints import read_checkpoint
from ensbench.store.logs import Log, read_logs, write_log
from ensbench.study.file import read_study
from tests.helpers import ROOT, patterned

pytestmark = pytest.mark.filterwarnings("ignore:the temperature hit")
seeds = pytest.mark.parametrize("seed", range(12))


def classifier(seed, members=1):
    """Of any sharpness and skill, with a shape that falls anywhere among the kernels' tiles."""
    generator = np.random.default_rng(seed)
    examples, classes = generator.integers(40, 1300), generator.choice([2, 3, 10, 37, 201])
    labels = generator.integers(classes, size=examples)
    scores = generator.normal(size=(members, examples, classes)) + generator.uniform(1, 2.5) * np.eye(classes)[labels]
    return generator, 10 ** generator.uniform(-0.3, 0.7) * scores, labels


def scores(predictions, labels):
    return compute_metrics(predictions, labels) | {"temperature": fit_temperature(predictions, labels)}


@seeds
def test_scores_equal_the_plain_ones(seed):
    _, (logits,), labels = classifier(seed)
    log_probs = log_softmax(logits, axis=1)
    assert compute_metrics(logits, labels) == pytest.approx(plain_scoring.metrics(log_probs, labels), abs=1e-8)
    assert fit_temperature(logits, labels) == pytest.approx(plain_scoring.temperature(log_probs, labels, 1e-8), 1e-6)


@seeds
def test_curves_equal_the_plain_ones(seed):
    _, members, labels = classifier(seed, members=3)
    expected = plain_scoring.curve(list(log_softmax(members, axis=2)), labels, splits=1, tolerance=1e-8)
    pd.testing.assert_frame_equal(score_curve(members, labels, splits=1), expected, rtol=0, atol=5e-6)


@seeds
def test_no_score_depends_on_the_order_of_examples_or_classes_or_on_a_rows_offset(seed):
    generator, (logits,), labels = classifier(seed)
    rows, columns = map(generator.permutation, logits.shape)
    expected = pytest.approx(scores(logits, labels), rel=1e-6)
    assert scores(logits[rows], labels[rows]) == expected
    assert scores(logits[:, columns], columns.argsort()[labels]) == expected
    assert scores(logits + generator.normal(0, 1000, (len(logits), 1)), labels) == expected
    assert scores(softmax(logits, axis=1), labels) == expected


@seeds
def test_the_same_values_score_the_same_in_any_type_and_layout(seed):
    _, (logits,), labels = classifier(seed)
    half = logits.astype(np.float16)
    read_only = np.frombuffer(half.astype(np.float32).tobytes(), np.float32).reshape(half.shape)
    forms = (half, read_only, half.astype(">f4"), half.astype(np.longdouble), torch.from_numpy(half).float().T.T)
    forms += (np.asfortranarray(half, np.float64), half.astype(float).repeat(2, 1)[:, ::2])
    targets = (labels, labels.astype(np.uint8), labels.astype(np.float32), labels[:, None], labels.tolist())
    targets += (np.eye(half.shape[1], dtype=bool)[labels], torch.from_numpy(labels).int())
    expected = scores(half.astype(float), labels)
    for form, target in zip(forms, targets, strict=True):
        assert scores(form, target) == expected


@seeds
def test_a_whole_ensembles_scores_do_not_depend_on_its_order_or_on_doubling_it(seed):
    generator, members, labels = classifier(seed, members=4)
    ensembles = members, generator.permutation(members), [*members, *members]
    first, *others = (score_curve(each, labels)["value"].to_numpy()[-10:] for each in ensembles)
    for other in others:
        np.testing.assert_allclose(other, first, atol=1e-6)


def test_threads_change_no_digit(monkeypatch):
    _, members, labels = classifier(4, members=2)
    alone = score_curve(members, labels)
    monkeypatch.setattr(threads, "FEWEST_VALUES_A_THREAD", 1)
    monkeypatch.setattr(threads.numba.config, "NUMBA_NUM_THREADS", 5)
    pd.testing.assert_frame_equal(score_curve(members, labels), alone, check_exact=True)


@seeds
def test_dee_inverts_a_rising_baseline(seed):
    generator = np.random.default_rng(seed)
    curve, networks = generator.uniform(0.001, 0.1, 20).cumsum() - 3, generator.uniform(1, 20)
    assert deep_ensemble_equivalent(np.interp(networks, range(1, 21), curve), curve) == pytest.approx(networks)


def saved_by_someone(generator, rows):
    """In a dialect of CSV, with whatever a spreadsheet or an editor adds."""
    separator = str(generator.choice([",", ";", "\t"]))
    comma = separator != "," and generator.random() < 0.5
    text = io.StringIO(newline="")
    quoting = int(generator.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    writer = csv.writer(
        text, delimiter=separator, quoting=quoting, lineterminator=str(generator.choice(["\n", "\r\n"]))
    )
    for row in rows:
        writer.writerow(repr(cell).replace(".", ",", comma) if isinstance(cell, float) else cell for cell in row)
    writer.writerows([[""] * len(rows[0])] * generator.integers(3))
    return text.getvalue().encode(str(generator.choice(["utf-8", "utf-8-sig"])))


def rows_of(table):
    return [list(table), *table.astype(object).to_numpy().tolist()]


@seeds
def test_predictions_read_back_from_any_table(seed):
    generator, (logits,), labels = classifier(seed)
    table = pd.DataFrame(logits[:60]).add_prefix("class ")
    table.insert(generator.integers(table.shape[1] + 1), "label", labels[:60])
    Path("scores.csv").write_bytes(saved_by_someone(generator, rows_of(table)))
    saved = read_predictions("scores.csv")
    np.testing.assert_allclose(saved.only_member(), logits[:60], rtol=1e-11)
    np.testing.assert_array_equal(saved.labels, labels[:60])


def houses(generator):
    table = pd.DataFrame(generator.normal(size=(30, 3)) * 10.0 ** generator.integers(-6, 6, 3), columns=[*"aby"])
    return table.assign(town=np.resize(["Évora", 'a "b", c; d', "two\nlines"], 30))


@seeds
def test_features_read_back_from_any_table_in_any_order_of_columns(seed):
    table = houses(generator := np.random.default_rng(seed))
    Path("houses.csv").write_bytes(saved_by_someone(generator, rows_of(table[generator.permutation(table.columns)])))
    features = Features.read(Path("houses.csv"), "y", (), ())
    np.testing.assert_allclose(np.c_[features.x[:, :2], features.y], table[[*"aby"]], rtol=1e-9)
    np.testing.assert_array_equal(features.x[:, 2:].argmax(1), np.resize([2, 0, 1], 30))


def a_log(seed, folder=Path("logs")):
    _, members, labels = classifier(seed, members=2)
    log = Log("my, data", "Net [2]", "naïve", "x", score_curve(members, labels).assign(repeat=1), {"seed": 0})
    return log, write_log(folder, log)


@seeds
def test_a_log_reads_back_from_any_table_and_from_a_zip(seed):
    log, path = a_log(seed)
    path.write_bytes(saved_by_someone(np.random.default_rng(seed), rows_of(pd.read_csv(path))))
    with zipfile.ZipFile("logs.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(path)
    for (found,) in map(read_logs, (path, Path("logs.zip"))):
        assert found.name == log.name
        pd.testing.assert_frame_equal(found.curves[list(log.curves)], log.curves, rtol=1e-9)


def sample_file(kind):
    """Writes a small one. Returns its path and its reader."""
    generator, (logits,), labels = classifier(0)
    logits, labels, path = logits[:30, :3], labels[:30] % 3, Path(kind)
    if kind == "images.npz":
        np.savez_compressed(path, **dict(zip(("x_test", "y_test"), patterned(8), strict=True)))
        return path, lambda path: open_dataset(str(path), Path()).test
    if kind == "houses.csv":
        houses(generator).to_csv(path, index=False)
        return path, lambda path: Features.read(path, "y", (), ())
    if kind == "log.csv":
        return a_log(0)[1], read_logs
    if kind == "logs.zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.write(a_log(0)[1])
        return path, read_logs
    if kind == "study.toml":
        path.write_bytes((ROOT / "ensbench/study/shipped/demo.toml").read_bytes())
        return path, lambda path: read_study(path, StatusOptions(study=kind)).overrides()
    if kind == "checkpoint.pt":
        path.write_bytes(next((ROOT / "tests/format_1").glob("*.pt")).read_bytes())
        return path, read_checkpoint
    writers = {
        ".npy": lambda: np.save(path, logits),
        ".npz": lambda: np.savez(path, logits=logits, labels=labels),
        ".pt": lambda: torch.save({"logits": torch.tensor(logits), "labels": torch.tensor(labels)}, path),
        ".safetensors": lambda: save_file({"logits": torch.tensor(logits)}, path),
        ".csv": lambda: pd.DataFrame(logits).assign(label=labels).to_csv(path),
    }
    writers[path.suffix]()
    return path, lambda path: read_predictions(str(path))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "kind",
    ["images.npz", "houses.csv", "log.csv", "logs.zip", "study.toml", "checkpoint.pt"]
    + [f"scores.{suffix}" for suffix in ("npy", "npz", "pt", "safetensors", "csv")],
)
def test_a_damaged_file_is_read_or_refused_in_one_line(kind):
    path, read = sample_file(kind)
    whole, generator, refusals = path.read_bytes(), np.random.default_rng(0), []
    read(path)
    for trial in range(40):
        place, noise = generator.integers(len(whole)), generator.bytes(generator.integers(1, 9))
        rest = (b"", noise + whole[place + len(noise) :], noise + whole[place:], whole[place + 40 :])[trial % 4]
        path.unlink()  # the last one may still be mapped
        path.write_bytes(whole[:place] + rest)
        try:
            read(path)
        except EnsbenchError as problem:
            refusals.append(str(problem))
    assert refusals
    assert not [message for message in refusals if "\n" in message]
