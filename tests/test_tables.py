"""Tables: layout detection, columns by heading, rows by id, and labels by class name."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import softmax

from ensbench import EnsbenchError
from ensbench.data.features import Features
from ensbench.data.predictions import read_predictions, read_split
from ensbench.data.tables import read_table
from ensbench.pipeline.prediction_files import PredictionFiles
from ensbench.store.log_rows import read_rows

ROW_COUNT, CLASS_NAMES = 30, np.array(["tabby cat", "dog", "émeu"])
GENERATOR = np.random.default_rng(0)
LABELS, IDS, ORDER = np.arange(ROW_COUNT) % 3, np.arange(100, 100 + ROW_COUNT), GENERATOR.permutation(ROW_COUNT)
LOGITS = GENERATOR.normal(size=(ROW_COUNT, 3)) + 3 * np.eye(3)[LABELS]
LOSS, PREDICTED = GENERATOR.exponential(size=ROW_COUNT), (LABELS + (IDS % 7 == 0)) % 3
NUMBERED = pd.DataFrame(LOGITS).add_prefix("z")
NAMED = pd.DataFrame(LOGITS, columns=CLASS_NAMES)
PROBABILITIES = pd.DataFrame(softmax(LOGITS, axis=1), columns=CLASS_NAMES)
FILE_NAMES = [f"image {number}.png" for number in IDS]


def save_file(name, content):
    """Writes a DataFrame or a string as CSV, a dict as .npz and an array as .npy. Returns the file name."""
    if isinstance(content, pd.DataFrame | str):
        Path(f"{name}.csv").write_text(content if isinstance(content, str) else content.to_csv(index=False))
        return f"{name}.csv"
    if isinstance(content, dict):
        np.savez(name, **content)
        return f"{name}.npz"
    np.save(name, content)
    return f"{name}.npy"


def load_files(*contents, labels=None):
    files = PredictionFiles(None if labels is None else save_file("labels", labels), "auto")
    members = files.add_files([save_file(f"member{index}", content) for index, content in enumerate(contents)])
    return [files.get_logits(member) for member in members], files.labels


def assert_reference_values(members, labels):
    np.testing.assert_array_equal(labels, LABELS)
    for logits in members:
        np.testing.assert_allclose(softmax(logits, axis=1), PROBABILITIES, atol=1e-6)


@pytest.mark.parametrize(
    ("text", "headings", "lines"),
    [
        ("a,b\n1.5,2\n3.5,4", ["a", "b"], [2, 3]),
        ("sep=;\r\na;b\r\n1,5;2\r\n\r\n3,5;4\r\n;\r\n", ["a", "b"], [3, 5]),
        ("a,b\r\r\n1.5,2\r\r\n3.5,4\r\r\n", ["a", "b"], [2, 3]),
        ("Run 7, final\n\nGroup,\na,b,\n1.5,2,\n3.5,4,\n", ["a", "b"], [5, 6]),
        ("# seed 1\n  1.5  2\n# comment\n  3.5  4 \n", ["", ""], [2, 4]),
        ("# the label is not here\n1.5 2\n3.5 4\n", ["", ""], [2, 3]),
        ("# a label\n1.5 2\n3.5 4\n", ["a", "label"], [2, 3]),
        ("1,5;2\n3,5;4\n", ["", ""], [1, 2]),
        ('"a" "b"\n"x" 1.5 2\n"y" 3.5 4\n', ["", "a", "b"], [2, 3]),
        ('text,a,b\n"x\n9,9,9",1.5,2\n# y; z,3.5,4\n', ["text", "a", "b"], [3, 4]),
    ],
)
def test_layout_is_detected(text, headings, lines):
    cells = read_table(text.encode(), "label".__eq__, lambda _: True).cells
    assert (cells.columns.tolist(), cells.index.tolist()) == (headings, lines)
    assert cells.iloc[:, -2:].map(lambda cell: float(str(cell).replace(",", "."))).to_numpy().tolist() == [
        [1.5, 2],
        [3.5, 4],
    ]


@pytest.mark.parametrize("pattern", ["p{}", "{}", "Class {}", "prob_{}_mean", "logits[{}]"])
@pytest.mark.parametrize("start", [0, 1])
def test_numbered_columns_are_ordered_by_number(pattern, start):
    logits = np.random.default_rng(0).normal(size=(12, 12))
    table = pd.DataFrame(logits, columns=[pattern.format(start + index) for index in range(12)]).sort_index(axis=1)
    np.testing.assert_allclose(read_predictions(save_file("sorted", table)).only_member(), logits)


SINGLE_TABLES = {
    "loss": NUMBERED.assign(loss=LOSS, label=LABELS),
    "unknown columns": NUMBERED.assign(age=IDS % 9, height=-LOSS, label=LABELS),
    "metadata beside names": NAMED.assign(
        Entropy=LOSS, per_example_loss=LOSS, fold=0, correct=LABELS == PREDICTED, y=LABELS
    ),
    "maximum in the family": PROBABILITIES.add_prefix("p_").assign(p_max=PROBABILITIES.max(axis=1), label=LABELS),
    "logits and softmax": pd.concat([PROBABILITIES.add_prefix("prob_"), NAMED.add_suffix("_logit")], axis=1).assign(
        label=LABELS
    ),
    "score of the true class": NAMED.assign(logp_true=-LOSS, pred_logit=LOGITS.max(1), label=LABELS),
    "a class named top": NAMED.set_axis(["top", "shoe", "true"], axis=1).add_suffix("_logit").assign(label=LABELS),
    "true logit in the family": NAMED.add_prefix("logit_").assign(logit_true=LOGITS[IDS - 100, LABELS], label=LABELS),
    "a class named target": NAMED.set_axis(["target", "nontarget", "other"], axis=1).assign(label=LABELS),
    "a class named loss": NAMED.set_axis(["win", "draw", "loss"], axis=1).assign(label=LABELS),
    "a class named id": PROBABILITIES.set_axis(["en", "id", "y"], axis=1).assign(label=LABELS),
    "repeated class name": NAMED.set_axis(["crane", "dog", "crane"], axis=1).assign(label=LABELS),
    "true and predicted": NUMBERED.assign(pred_label=PREDICTED, true_label=LABELS),
    "label is predicted": NUMBERED.assign(label=PREDICTED, groundTruth=LABELS),
    "text labels": NAMED.add_prefix("p_").assign(label=np.strings.upper(CLASS_NAMES[LABELS]), pred=CLASS_NAMES[0]),
    "case-sensitive classes": NAMED.set_axis([*"aAb"], axis=1).assign(label=np.array([*"aAb"])[LABELS]),
    "number and name": NUMBERED.assign(class_name=CLASS_NAMES[LABELS], class_id=LABELS),
    "labels as the headings": NAMED.set_axis(["p1", "p2", "p3"], axis=1).assign(label=LABELS + 1),
    "free text": NUMBERED.assign(text=["12", 'two\n"lines"', *["a, b"] * 28], label=LABELS),
    "class names in an archive": {"logits": LOGITS, "labels": CLASS_NAMES[LABELS], "classes": CLASS_NAMES},
    "predictions in an archive": {"logits": LOGITS, "pred_labels": PREDICTED, "y_true": LABELS},
}


@pytest.mark.parametrize("name", SINGLE_TABLES)
def test_columns_are_identified_by_heading(name):
    assert_reference_values(*load_files(SINGLE_TABLES[name]))


WITH_IDS, ID_LABELS = NUMBERED.assign(id=IDS), pd.DataFrame({"id": IDS, "label": LABELS})
FILE_SETS = {
    "swapped columns": ([NAMED, NAMED.iloc[:, [2, 0, 1]].add_prefix("logit_")], LABELS),
    "unrelated headings": ([NAMED, NUMBERED, LOGITS], CLASS_NAMES[LABELS]),
    "shuffled rows": ([WITH_IDS.iloc[ORDER], WITH_IDS[::-1]], ID_LABELS),
    "labels without ids": ([WITH_IDS, WITH_IDS.iloc[ORDER]], LABELS),
    "embedded labels": ([WITH_IDS.assign(y=LABELS), WITH_IDS.assign(y=LABELS).iloc[ORDER]], None),
    "more labels": ([WITH_IDS.iloc[ORDER]], pd.concat([ID_LABELS.assign(id=IDS + 100), ID_LABELS])),
    "row numbers beside ids": ([WITH_IDS.iloc[ORDER].reset_index(drop=True).to_csv()], ID_LABELS.to_csv()),
    "pandas index": ([NUMBERED.iloc[ORDER].to_csv()], pd.Series(LABELS).to_csv()),
    "index of another table": ([NUMBERED.to_csv()], pd.Series(LABELS, 3 * ORDER, name="y").to_csv()),
    "archive": ([{"logits": LOGITS[ORDER], "ids": [f"0{number}" for number in IDS[ORDER]]}], ID_LABELS),
    "labels in an archive": ([WITH_IDS[::-1]], {"sample_ids": IDS, "labels": LABELS}),
    "file names": (
        [NAMED.assign(filename=FILE_NAMES).iloc[ORDER]],
        pd.DataFrame({"image": FILE_NAMES, "species": CLASS_NAMES[LABELS]}),
    ),
    "no headers": (
        [NAMED.set_axis(FILE_NAMES).iloc[ORDER].to_csv(header=False)],
        pd.Series(LABELS, FILE_NAMES).to_csv(header=False),
    ),
    "one name a line": ([NAMED], "\n".join(CLASS_NAMES[LABELS])),
    "one-hot by heading": ([NAMED], pd.get_dummies(CLASS_NAMES[LABELS])),
    "blank line among labels": ([NUMBERED], "label\n\n" + "\n".join(map(str, LABELS))),
    "64-bit ids": (
        [NUMBERED.assign(id=IDS + 2**60)[::-1].to_csv(index=False).replace("\n", "\n\n", 2)],
        ID_LABELS.assign(id=IDS + 2**60),
    ),
    "metadata in the label file": ([NAMED], pd.DataFrame({"species": CLASS_NAMES[LABELS], "fold": IDS % 2})),
    "unlisted integer id": ([NAMED.assign(patient=IDS).iloc[ORDER]], pd.DataFrame({"patient": IDS, "digit": LABELS})),
    "unlisted text id": ([NAMED.assign(url=FILE_NAMES), NAMED.assign(url=FILE_NAMES).iloc[ORDER]], LABELS),
    "unique values that differ": ([NAMED.assign(answer=FILE_NAMES), NAMED.assign(answer=IDS)], LABELS),
    "ranks": ([NUMBERED.assign(rank=ORDER), NUMBERED.assign(rank=ORDER[::-1])], LABELS),
    "unlisted id in an archive": (
        [{"logits": LOGITS[ORDER], "patient": IDS[ORDER]}],
        {"patient": IDS, "labels": LABELS, "config": np.array({})},
    ),
    "constant ids": ([NUMBERED.assign(run_id=1), NUMBERED.assign(run_id=2)], LABELS),
}


@pytest.mark.parametrize("name", FILE_SETS)
def test_files_are_aligned(name):
    contents, labels = FILE_SETS[name]
    assert_reference_values(*load_files(*contents, labels=labels))


BINARY_LABELS = (LABELS == 0).astype(int)
POSITIVE, HARD_POSITIVE = PROBABILITIES.iloc[:, 0].to_numpy(), (PREDICTED == 0).astype(float)


@pytest.mark.parametrize("label_type", [int, bool])
@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"p0": 1 - POSITIVE, "p1": POSITIVE}, POSITIVE),
        ({"p_true": POSITIVE, "p_false": 1 - POSITIVE}, POSITIVE),
        ({"logit_true": np.log(POSITIVE), "logit_false": np.log1p(-POSITIVE)}, POSITIVE),
        ({"True": POSITIVE, "False": 1 - POSITIVE}, POSITIVE),
        ({"False": 1 - HARD_POSITIVE, "True": HARD_POSITIVE}, HARD_POSITIVE),
        ({"True": 1.0 * BINARY_LABELS, "False": 1.0 - BINARY_LABELS}, BINARY_LABELS),
        ({"p0": 1 - POSITIVE}, POSITIVE),
        ({"id": IDS, "0": POSITIVE}, POSITIVE),
    ],
)
def test_binary_classes_follow_the_headings(columns, expected, label_type):
    (logits,), labels = load_files(pd.DataFrame(columns).assign(label=BINARY_LABELS.astype(label_type)))
    np.testing.assert_array_equal(labels, BINARY_LABELS)
    np.testing.assert_allclose(softmax(logits, axis=1)[:, 1], expected, atol=1e-6)


@pytest.mark.parametrize("id_heading", ["id", "SK_ID_CURR"])
def test_a_fractional_target_is_the_score(id_heading):
    submission = pd.DataFrame({id_heading: IDS, "target": POSITIVE})
    (logits,), _ = load_files(submission.iloc[ORDER], labels=submission.assign(target=BINARY_LABELS))
    np.testing.assert_allclose(softmax(logits, axis=1)[:, 1], POSITIVE)


@pytest.mark.parametrize("heading", ["true", "top", "image", "model", "file", "y", "target"])
@pytest.mark.parametrize("decimals", [0, 4])
def test_columns_that_sum_to_1_are_classes_under_any_heading(heading, decimals):
    expected = softmax(30 * LOGITS, axis=1).round(decimals)
    (logits,), labels = load_files(pd.DataFrame(expected, columns=["a", "b", heading]).assign(label=LABELS))
    np.testing.assert_array_equal(labels, LABELS)
    np.testing.assert_allclose(softmax(logits, axis=1), expected, atol=1e-3)


@pytest.mark.parametrize("is_by_position", [True, False])
def test_a_default_index_is_resolved_by_log_likelihood(is_by_position):
    """The most probable class is always 0, so accuracy is the same in either order."""
    generator = np.random.default_rng(0)
    positive, index = 0.45 * generator.random(1000) ** 4, generator.permutation(1000)
    labels = pd.Series((generator.random(1000) < positive).astype(int), name="target")
    labels = labels.set_axis(index) if is_by_position else labels[index]
    (logits,), _ = load_files(pd.DataFrame({0: 1 - positive, 1: positive}).to_csv(), labels=labels.to_csv())
    np.testing.assert_allclose(softmax(logits, axis=1)[:, 1], positive if is_by_position else positive[index])


def test_a_label_and_its_complement_are_not_one_hot():
    _, labels = load_files(POSITIVE, labels=pd.DataFrame({"label": BINARY_LABELS, "benign": 1 - BINARY_LABELS}))
    np.testing.assert_array_equal(labels, BINARY_LABELS)


def test_a_label_column_can_be_named():
    save_file("labels", pd.DataFrame({"label": PREDICTED, "digit": LABELS}))
    files = PredictionFiles("labels.csv:digit", "auto")
    assert_reference_values(list(map(files.get_logits, files.add_files([save_file("a", LOGITS)]))), files.labels)


def test_tensor_files_are_aligned_by_id():
    torch.save({"logits": torch.tensor(LOGITS[ORDER]), "paths": [FILE_NAMES[row] for row in ORDER]}, "a.pt")
    torch.save({"logits": torch.tensor(LOGITS[::-1].copy()), "idx": torch.tensor(IDS).flip(0)}, "b.pt")
    files = PredictionFiles(save_file("labels", ID_LABELS.assign(file=FILE_NAMES)), "auto")
    assert_reference_values(list(map(files.get_logits, files.add_files(["a.pt", "b.pt"]))), files.labels)


def test_calibration_splits_take_true_labels_by_name():
    content = {"val_logits": LOGITS, "val_labels": CLASS_NAMES[LABELS], "val_pred_labels": PREDICTED}
    saved = read_split(Path(save_file("net", content | {"class_names": CLASS_NAMES})), "val")
    assert_reference_values(saved.members, saved.labels)


@pytest.mark.parametrize(
    ("contents", "labels", "message"),
    [
        *(([NUMBERED.assign(**{name: PREDICTED})], None, "holds no labels") for name in ("pred_label", "top_class")),
        ([{"logits": LOGITS, "predicted_labels": PREDICTED}], None, "holds no labels"),
        ([NUMBERED], pd.DataFrame({"id": IDS, "y_pred": PREDICTED}), "'y_pred' holds predictions"),
        ([NUMBERED], {"preds": PREDICTED}, "holds the true labels"),
        ([NUMBERED.assign(label=LABELS, target=PREDICTED)], None, "several columns of labels"),
        ([NUMBERED], "file,label\na,\nb,0\nc,1\n", "line 2 has an empty cell in the column 'label'"),
        ([NUMBERED], 'label\n""\n0\n1\n', "line 2 has an empty cell"),
        (["about " + NUMBERED.to_csv(header=False, index=False)], LABELS, "line 1 has 'about"),
        ([NAMED.assign(distance=3 * LOSS)], LABELS, "'distance' does not look like"),
        ([PROBABILITIES.add_prefix("p_a_").join(PROBABILITIES.add_prefix("p_b_"))], LABELS, "rows that sum to 2"),
        ([NAMED], pd.DataFrame({"species": CLASS_NAMES[LABELS], "site": IDS % 2}), "write FILE:COLUMN"),
        ([NUMBERED], LABELS + 1, "look 1-based"),
        ([NAMED.assign(label=["dog", "fox", "dog"] * 10)], None, "'fox' on line 3 is not one of the classes"),
        ([LOGITS], CLASS_NAMES[LABELS], "text labels need one column"),
        ([NAMED, NAMED.rename(columns={"dog": "fox"})], LABELS, "no single column for the class 'dog'"),
        ([NAMED.iloc[:, [2, 0, 1]], NAMED], LABELS, "name it first"),
        ([WITH_IDS.iloc[ORDER], WITH_IDS], LABELS, "name it first"),
        ([WITH_IDS], ID_LABELS.assign(id=IDS[ORDER]), "remove the ids to match rows by position"),
        ([(0 * NUMBERED + 0.5).to_csv()], pd.Series(LABELS, ORDER).to_csv(), "by position or by index"),
        ([NAMED.assign(patient=IDS + 1).iloc[ORDER]], ID_LABELS.rename(columns={"id": "patient"}), "patient 130"),
        ([WITH_IDS.iloc[ORDER], NUMBERED.assign(answer=FILE_NAMES)], ID_LABELS, "member1.csv: has no ids"),
        ([NUMBERED.assign(label=LABELS / 2)], None, "label 0.5 in row 1"),
        ([WITH_IDS.assign(id=IDS + 1)], ID_LABELS, "has no row with id 130"),
        ([WITH_IDS.assign(id=IDS // 2), WITH_IDS.assign(id=IDS // 2)[::-1]], LABELS, "id 50 is repeated"),
        ([WITH_IDS.iloc[ORDER], LOGITS[ORDER]], ID_LABELS, "member1.npy: has no ids"),
        ([NUMBERED.set_axis([*FILE_NAMES[1:], "Mean"]).to_csv()], LABELS, "line 31 is a 'Mean' row"),
        ([NUMBERED.assign(p0=LOSS, p1=LOSS)], LABELS, "two sets of class scores"),
        ([pd.DataFrame({"prob": 1 / (1 + LOSS), "height": LOSS})], LABELS % 2, "'height' does not look like"),
        ([pd.DataFrame({"score": 0.5 + 0.5 / (1 + LOSS), "pred": IDS % 2})], LABELS % 2, "'score' does not look like"),
    ],
)
def test_ambiguous_predictions_are_refused(contents, labels, message):
    with pytest.raises(EnsbenchError, match=message):
        load_files(*contents, labels=labels)


HOUSES = pd.DataFrame({"area": IDS[ORDER], "quality": ["good", "average"] * 15, "price": (100 * LOSS).round(1)})
TOTAL = HOUSES["price"].sum()


def read_houses(content, target="price", numeric=()):
    return Features.read(Path(save_file("houses", content)), target, (), (), numeric)


@pytest.mark.parametrize(
    ("content", "target", "message"),
    [
        (HOUSES.to_csv() + f"Total,1,good,{TOTAL}\n", "price", "line 32 is a 'Total' row"),
        (HOUSES.to_csv(index=False) + f"115,Mean:,{TOTAL / ROW_COUNT:.1f}\n", "price", "line 32 is a 'Mean:' row"),
        (HOUSES.to_csv() + f"Total,1,good,{0.9 * TOTAL}\n", "price", "line 32 is a 'Total' row"),
        (HOUSES.to_csv() + f"Celkem,1,good,{TOTAL}\n", "price", "line 32 is a total row"),
        (HOUSES.to_csv() + 2 * f"Subtotal,1,good,{TOTAL}\n", "price", "line 32 is a total row"),
        ("5,11,3\n" + HOUSES.assign(quality=LABELS).to_csv(header=False, index=False), "11", "has no header"),
        (HOUSES.to_csv(header=False, index=False), "price", "has no header"),
        (HOUSES.assign(house=IDS), "price", "'house' counts the rows, from 100"),
        (HOUSES.assign(owner=FILE_NAMES), "price", "the limit for one-hot encoding 30 rows is 15"),
    ],
)
def test_ambiguous_regression_tables_are_refused(content, target, message):
    with pytest.raises(EnsbenchError, match=message):
        read_houses(content, target)


@pytest.mark.parametrize("headings", [["0", "1", "2"], ["2019", "kind", "2020"]])
def test_numbers_may_be_regression_headings(headings):
    np.testing.assert_array_equal(read_houses(HOUSES.set_axis(headings, axis=1), headings[2]).y, HOUSES["price"])


def test_identifiers_are_not_regression_inputs():
    features = read_houses(HOUSES.assign(Id=ORDER, houseID=FILE_NAMES, No=IDS))
    assert features.identifiers == ["houseID", "Id", "No"]
    np.testing.assert_array_equal(features.x, read_houses(HOUSES).x)
    features = read_houses(HOUSES.assign(index=LOSS, year=IDS, dose=IDS, store_id=LABELS), numeric=["dose"])
    assert features.categories == dict.fromkeys(["area", "dose", "index", "year"]) | {
        "quality": ["average", "good"],
        "store_id": ["0", "1", "2"],
    }


@pytest.mark.parametrize("category", ["average", "total"])
def test_a_rare_category_is_not_a_summary_row(category):
    assert len(read_houses(HOUSES.assign(quality=["good"] * 28 + [category, "good"])).y) == ROW_COUNT


def test_a_measurement_named_no_is_an_input():
    assert "NO" in read_houses(HOUSES.assign(NO=7 * ORDER)).categories
    assert read_houses(HOUSES.assign(NO=ORDER + 1)).identifiers == ["NO"]


LOG_HEADER = "rowid,dataset,architecture,ensemble_method,n_samples,metric,value,info\n0,D,M,m,1,ll,-1,repeat=1\n"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1,D,M,m,2,ll,,repeat=1", r"an empty cell for value \(line 3\)"),
        ("1,D,M,m,2,ll,nan,repeat=1", "'nan' for value"),
        ("1,D,M,m,2,,-1,repeat=1", "an empty cell for metric"),
        ("1,d,M,m,2,ll,-1,repeat=1", "'d' for dataset .* one spelling"),
        ("1,D,M,m,2000000,ll,-1,repeat=1", "limit of 1,000,000"),
    ],
)
def test_incomplete_logs_are_refused(row, message):
    with pytest.raises(EnsbenchError, match=message):
        read_rows((LOG_HEADER + row).encode())


def test_the_papers_logs_may_have_blank_values():
    rows, is_paper_log = read_rows(b",dataset,model,method,n_samples,metric,value,info\n0,D,M,m,1,ll,,\n")
    assert (is_paper_log, rows["value"].isna().tolist()) == (True, [True])
