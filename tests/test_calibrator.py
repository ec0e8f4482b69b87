"""`BNNLRCalibrator` from Python."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import log_softmax, softmax
from torch.profiler import profile

from benchmarks import plain_bnnlr
from ensbench import BNNLRCalibrator, EnsbenchError, compute_metrics, fit_temperature
from ensbench.errors import TemperatureBoundWarning
from ensbench.estimators.bnnlr import sampling
from ensbench.estimators.bnnlr.baseline import fit_temperature_and_offsets
from ensbench.estimators.bnnlr.examples import Examples
from ensbench.estimators.bnnlr.presets import ROWS
from ensbench.estimators.bnnlr.settings import Settings
from ensbench.scoring.curves import fit_regularized_temperature
from ensbench.scoring.reliability import reliability
from tests.helpers import logits_and_labels

LOGITS, LABELS = logits_and_labels(500)
NEW, NEW_LABELS = logits_and_labels(3000, seed=1)


def quick(logits=LOGITS, labels=LABELS, **settings):
    return BNNLRCalibrator(**{"epochs": 3, "layer_dim": 8} | settings).fit(logits, labels)


def gain_over_temperature(logits, labels, new, new_labels):
    ours = compute_metrics(BNNLRCalibrator().fit(logits, labels).predict(new), new_labels)
    scaled = compute_metrics(new / fit_temperature(logits, labels), new_labels)
    return ours["acc"] - scaled["acc"], ours["ll"] - scaled["ll"]


@pytest.mark.parametrize("classes", [2, 10, 50])
def test_the_default_loses_next_to_nothing_where_a_temperature_is_the_best_there_is(classes):
    accuracy, ll = gain_over_temperature(*logits_and_labels(2000, classes), *logits_and_labels(10_000, classes, 1))
    assert accuracy > -0.003
    assert ll > -0.005


@pytest.mark.parametrize("spoil", [lambda z: z + np.array([5, 0, 0, -5]), lambda z: np.exp(z / 5)])
def test_the_default_beats_a_temperature_on_biased_or_bent_logits(spoil):
    logits, labels = logits_and_labels(3000)
    assert gain_over_temperature(spoil(logits), labels, spoil(NEW), NEW_LABELS)[1] > 0.02


def test_the_residual_form_starts_as_temperature_scaling_and_its_shared_outputs_keep_the_order():
    form = BNNLRCalibrator().start(Examples.of(LOGITS, LABELS, None)).form
    for layer in form.network.layers:
        layer.wlog_sigma.data.fill_(-30), layer.blog_sigma.data.fill_(-30)
    encoded, outputs = form.encode(form.columns(NEW)), torch.zeros(20, 6, len(NEW))
    expected = softmax(NEW / fit_regularized_temperature(LOGITS, LABELS), 1)
    np.testing.assert_allclose(form.new_logits(form.network.draw([0]), encoded)[0].softmax(0).T, expected, atol=1e-5)
    outputs[:, 4:].uniform_(-4, 4)
    assert (form.decode(outputs, encoded).argmax(1).numpy() == NEW.argmax(1)).all()


def test_logits_log_probs_and_probabilities_of_any_type_give_the_same():
    expected = quick(n_samples=5).predict(NEW)
    for convert in (
        lambda z: 2.5 * z,
        lambda z: z.astype(np.float64) + 1e6,
        lambda z: log_softmax(z, 1),
        lambda z: softmax(z.astype(np.float64), 1),
        lambda z: np.asfortranarray(z)[::-1][::-1],
        lambda z: torch.tensor(z, requires_grad=True),
    ):
        calibrator = quick(convert(LOGITS), np.eye(4)[LABELS], n_samples=5)
        np.testing.assert_allclose(calibrator.predict(convert(NEW)), expected, atol=2e-4)


@pytest.mark.parametrize("form", ["residual", "plain"])
@pytest.mark.filterwarnings("ignore:no example")
def test_zeros_and_masked_classes_give_finite_probabilities(form):
    rounded = softmax(LOGITS, 1).round(3)
    for fitted in (rounded, np.c_[LOGITS, np.full(500, -np.inf)]):
        probabilities = quick(fitted, form=form, epochs=20, n_samples=20).predict(fitted)
        np.testing.assert_allclose(probabilities.sum(1), 1, rtol=1e-12)
        assert compute_metrics(probabilities, LABELS)["acc"] > 0.75


def test_a_single_column_keeps_the_meaning_that_it_had_in_fit():
    logits, labels = logits_and_labels(500, 2)
    calibrator = quick(logits[:, 1] - logits[:, 0], labels)
    np.testing.assert_allclose(calibrator.predict([0.25]), calibrator.predict([[0, 0.25]]))
    with pytest.raises(EnsbenchError, match="for one example"):
        quick(logits, labels).predict(logits[0])


@pytest.mark.parametrize("form", ["residual", "plain"])
def test_a_binary_calibrator_takes_many_probabilities_and_a_batch_of_rare_events(form):
    logits, labels = logits_and_labels(500, 2)
    column = (logits[:, 1] - logits[:, 0]).astype(np.float64)
    calibrator, rare = quick(column, labels, form=form), column < -12
    expected = calibrator.predict(column)
    np.testing.assert_allclose(calibrator.predict(1 / (1 + np.exp(-column))), expected, atol=1e-4)
    np.testing.assert_allclose(calibrator.predict(column[rare]), expected[rare], atol=1e-5)


def test_rounded_probabilities_stay_probabilities_a_row_at_a_time():
    calibrator, row = quick(softmax(LOGITS, 1).round(2)), np.array([[0.01, 0.03, 0.03, 0.91]])
    np.testing.assert_allclose(calibrator.predict(row), calibrator.predict(row / row.sum()), atol=1e-6)


def subsample_classes(logits, labels, keep_rates):
    is_kept = np.random.default_rng(0).random(len(labels)) < np.array(keep_rates)[labels]
    return logits[is_kept], labels[is_kept]


@pytest.mark.parametrize("keep_rates", [(1, 1, 0, 1), (0, 1, 0, 1), (1, 1, 0.01, 1), (1, 0.01, 0, 1), (1, 0, 0, 0)])
def test_missing_and_rare_classes_cost_no_accuracy(keep_rates):
    logits, labels = logits_and_labels(2000)
    calibrator = BNNLRCalibrator().fit(*subsample_classes(logits / 2, labels, keep_rates))  # calibrated at T = 1
    scores, expected = (compute_metrics(values, NEW_LABELS) for values in (calibrator.predict(NEW / 2), NEW / 2))
    assert scores["acc"] > expected["acc"] - 0.004
    assert scores["ll"] > expected["ll"] - 0.01


def test_the_class_frequencies_of_a_representative_set_are_learnt():
    logits, labels = subsample_classes(*logits_and_labels(12_000, 2), (1, 0.05))
    probabilities = BNNLRCalibrator().fit(logits[:2000], labels[:2000]).predict(logits[2000:])
    exact_logits = logits[2000:] / 2 + np.log([1, 0.05])
    scores, expected = (compute_metrics(values, labels[2000:]) for values in (probabilities, exact_logits))
    without_frequencies = compute_metrics(logits[2000:] / 2, labels[2000:])
    for metric in ("acc", "ll"):
        assert expected[metric] - scores[metric] < 0.15 * (expected[metric] - without_frequencies[metric])


def test_only_a_rare_class_that_the_classifier_considers_frequent_gets_an_offset():
    keep_rates = np.array([1, 1, 0.5, 0.001])
    logits, labels = subsample_classes(*logits_and_labels(20_000), keep_rates)
    for classifier_prior, expected in ((keep_rates, 0), (np.array([1, 1, 0.5, 1]), np.log(0.001))):
        temperature, offsets = fit_temperature_and_offsets(logits + 2 * np.log(classifier_prior), labels)
        assert temperature == pytest.approx(2, rel=0.05)
        assert not offsets[:3].any()
        assert offsets[3] == pytest.approx(expected, abs=1)  # it has about 5 examples
    assert not fit_temperature_and_offsets(LOGITS + np.array([5, 0, 0, -5]), LABELS)[1].any()


def test_the_plain_form_names_a_missing_class():
    with pytest.warns(UserWarning, match="no example has the label 2 "):
        quick(LOGITS[LABELS != 2], LABELS[LABELS != 2], form="plain")


def test_the_plain_form_never_mixes_raw_logits_and_log_probs():
    for given in (softmax(NEW[:1], 1), log_softmax(NEW[:1], 1), log_softmax(NEW, 1).astype(np.float16)):
        with pytest.raises(EnsbenchError, match="fitted on raw logits"):
            quick(form="plain").predict(given)
    calibrator = quick(softmax(LOGITS, 1), form="plain")
    np.testing.assert_allclose(calibrator.predict(NEW), calibrator.predict(log_softmax(NEW, 1)), atol=1e-5)


def test_examples_without_an_error_leave_the_predictions_as_they_are():
    with pytest.warns(TemperatureBoundWarning, match="right on all"):
        calibrator = BNNLRCalibrator().fit(LOGITS, LOGITS.argmax(1))
    assert calibrator.temperature == 1
    assert compute_metrics(calibrator.predict(NEW), NEW_LABELS)["ll"] > compute_metrics(NEW, NEW_LABELS)["ll"] - 0.01


@pytest.mark.parametrize("n_layers", [0, 2])
def test_predictions_and_the_search_equal_one_draw_at_a_time(n_layers, monkeypatch):
    monkeypatch.setattr(sampling, "VALUES_IN_LAYER", {"cpu": 5000})  # several blocks, each way
    calibrator = quick(form="plain", n_layers=n_layers, dkl_scale_factor=0.1, epochs=20, lr=0.1, seed=3)
    seeds = (sampling.draw_seed(3, number) for number in range(37))
    noises = [torch.randn(calibrator.form.size, generator=torch.Generator().manual_seed(seed)) for seed in seeds]
    means = list(plain_bnnlr.running_means(calibrator.form.network.layers, torch.tensor(LOGITS), noises))
    for samples in (1, 10, 37):
        np.testing.assert_allclose(calibrator.predict(LOGITS, samples), means[samples - 1], atol=2e-5)
    curve = calibrator.choose_samples(LOGITS, LABELS, 37)
    np.testing.assert_allclose(curve, [compute_metrics(mean, LABELS)["ece"] for mean in means], atol=1e-5)
    assert calibrator.n_samples == curve.argmin() + 1


def test_the_search_treats_tied_votes_as_scoring_does():
    calibrator = quick(form="plain", n_layers=0)
    calibrator.form.network.layers[0].blog_sigma.data.fill_(20)  # each draw is certain of one class
    expected = [compute_metrics(calibrator.predict(LOGITS, count), LABELS)["ece"] for count in range(1, 31)]
    np.testing.assert_allclose(calibrator.choose_samples(LOGITS, LABELS, 30), expected, atol=1e-7)


def test_the_reliability_table_adds_up_to_the_ece():
    for probabilities in (softmax(NEW / 3, 1), np.random.default_rng(0).multinomial(15, [0.25] * 4, 3000) / 15):
        table = reliability(probabilities, NEW_LABELS)
        ece = (table["examples"] * (table["accuracy"] - table["confidence"]).abs()).sum() / 3000
        assert (table["examples"].sum(), ece) == (
            3000,
            pytest.approx(compute_metrics(probabilities, NEW_LABELS)["ece"]),
        )
    assert reliability(np.array([[0.6, 0.4], [1.0, 0.0]]), np.zeros(2)).index.tolist() == [8, 14]


def test_the_search_draws_each_weight_once_in_memory_that_does_not_grow_with_m(monkeypatch):
    calibrator, peaks, drawn, original = quick(), [], [], sampling.draw_seed
    for most in (64, 1000):
        with profile(profile_memory=True) as watched:
            calibrator.choose_samples(LOGITS, LABELS, most)
        events = (event for event in watched.profiler.kineto_results.events() if event.name() == "[memory]")
        peaks.append(np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).max())
    assert 0 < peaks[1] <= peaks[0] * 1.05
    monkeypatch.setattr(sampling, "draw_seed", lambda seed, number: drawn.append(number) or original(seed, number))
    calibrator.choose_samples(LOGITS, LABELS, 1000)
    assert drawn == [*range(1000)]


def test_m_is_chosen_on_examples_that_were_not_fitted_on():
    kept, held = Examples.of(LOGITS, LABELS, None).parts
    assert (len(kept), len(held), len(np.unique(np.r_[kept.logits, held.logits], axis=0))) == (400, 100, 500)
    split, given = (
        quick(),
        BNNLRCalibrator(epochs=3, layer_dim=8).fit(kept.logits, kept.labels, held.logits, held.labels),
    )
    np.testing.assert_array_equal(split.predict(NEW), given.predict(NEW))
    assert split.n_samples == 100 + given.choose_samples(held.logits, held.labels)[99:].argmin()


def test_stages_annealing_and_an_early_stop():
    def rates(**settings):
        return [epoch["lr"] for epoch in quick(epochs=[2, 4], lr=(0.1, 0.02), **settings).history]

    assert rates() == pytest.approx([0.1, 0.1, 0.02, 0.015, 0.01, 0.005])
    assert rates(anneal=None) == [0.1, 0.1, 0.02, 0.02, 0.02, 0.02]
    assert rates(stop_at=4) == rates()[:4]


def test_warm_up_leaves_the_kl_out_of_epochs_0_to_d():
    without = quick(form="plain", epochs=4, dkl_scale_factor=0).history
    for after, unchanged in ((-1, 0), (0, 1), (2, 3)):
        history = quick(form="plain", epochs=4, dkl_after_epochs=after).history
        assert [a == b for a, b in zip(history, without, strict=True)] == [True] * unchanged + [False] * (4 - unchanged)


@pytest.mark.parametrize(("form", "weight"), [("plain", 0.3), ("residual", 0.3 / 500)])
def test_the_loss_is_the_mean_cross_entropy_plus_the_kl_in_the_forms_units(form, weight, monkeypatch):
    settings = {"form": form, "dkl_scale_factor": 0.3, "batch": 500, "MC_samples": 200, "exact_gradient": True}
    training = BNNLRCalibrator(n_layers=0, **settings).start(Examples.of(LOGITS, LABELS, None))
    monkeypatch.setattr(training.optimizer, "step", lambda: None)
    (layer,) = training.form.network.layers
    layer.wlog_sigma.data.fill_(-2)
    training.train_epoch()
    encoded, labels = training.form.encode(training.form.columns(LOGITS)), torch.tensor(LABELS)
    if form == "residual":
        smoothing = 2 / (2 + (LOGITS.argmax(1) != LABELS).sum())
        scaled_probabilities = softmax(LOGITS / fit_regularized_temperature(LOGITS, LABELS), 1)
        labels = torch.tensor((1 - smoothing) * np.eye(4)[LABELS] + smoothing * scaled_probabilities).float()
    outputs = (training.form.decode(layer(encoded[0].T).T[None], encoded)[0].T for _ in range(200))
    loss = sum(torch.nn.functional.cross_entropy(each, labels) for each in outputs) / 200
    assert training.history[0]["cross_entropy"] == pytest.approx(loss.item(), rel=0.01)
    expected = torch.autograd.grad(loss + weight * training.form.network.kl(), [layer.weight, layer.blog_sigma])
    torch.testing.assert_close(layer.weight.grad, expected[0], rtol=0, atol=0.02 * expected[0].abs().max())
    torch.testing.assert_close(layer.blog_sigma.grad, expected[1], rtol=0.05, atol=0)


def test_the_papers_kl_weight_needs_the_releases_gradient():
    logits, labels = logits_and_labels(2000, 10)
    logits = logits / 8 + 8 * np.eye(10)[logits.argmax(1)]  # as peaked as a deep network's
    settings = {"preset": "cifar10-densenet-121", "epochs": 40, "lr": 0.03, "n_samples": 100}
    ours, exact = (
        compute_metrics(BNNLRCalibrator(**settings | more).fit(logits, labels).predict(logits), labels)["acc"]
        for more in ({}, {"exact_gradient": True})
    )
    assert exact < 0.4 < 0.6 < ours
    assert [Settings.resolve(form="plain", dkl_scale_factor=kl).exact_gradient for kl in (1e-4, 0.1)] == [True, False]


def test_presets():
    assert len({Settings.resolve(preset=name) for name in ROWS}) == 42
    vgg = Settings.resolve(preset="cifar10-vgg-19")
    assert (vgg.topology(10), vgg.MC_samples, vgg.epochs, vgg.lr) == ((10, 64, 64, 10), 30, (10, 100), (0.01, 0.001))
    assert (vgg.form, vgg.dkl_scale_factor, vgg.last_epoch, vgg.n_samples) == ("plain", 0.1, 95, 15)
    assert Settings.resolve(preset="birds-resnet-101").topology(200) == (200, 200)
    assert Settings.resolve(preset="cars-resnet-18", max_samples=9).n_samples is None
    assert Settings.resolve(preset="cars-resnet-101").prior_is_learnable
    assert Settings.resolve(preset="cifar10-vgg-19", epochs=(1, 2)).last_epoch == 3
    assert Settings.resolve(preset="cifar10-vgg-19", epochs=[10, 100]) == vgg
    for spelling in ("gender-densenet-121", "cifar10-dpn-92", "vggface2-senetB", "svhn-wide-resnet-16x8"):
        assert Settings.resolve(preset=spelling).preset in ROWS


@pytest.mark.parametrize("settings", [{}, {"form": "plain", "n_layers": np.int64(2), "prior_is_learnable": True}])
def test_a_saved_calibrator_remembers_everything(settings):
    calibrator = quick(seed=4, **settings)
    calibrator.save("~/new folder/saved.bnn")
    loaded = BNNLRCalibrator.load("~/new folder/saved.bnn")
    np.testing.assert_array_equal(loaded.predict(NEW), calibrator.predict(NEW))
    for name in ("settings", "topology", "n_samples", "temperature", "history"):
        assert getattr(loaded, name) == getattr(calibrator, name)


def test_other_files_are_refused():
    quick().save("good.bnn")
    Path("cut.bnn").write_bytes(Path("good.bnn").read_bytes()[:900])
    torch.save(torch.load("good.bnn") | {"format_version": 2}, "later.bnn")
    torch.save({"state_dict": {}}, "other.bnn")
    torch.save({"estimator": Path("code")}, "code.bnn")
    causes = {"cut": "cannot be read|damaged", "later": "upgrade", "other": "is not a saved", "code": "never run"}
    for name, cause in causes.items():
        with pytest.raises(EnsbenchError, match=rf"{name}\.bnn: .*({cause})"):
            BNNLRCalibrator.load(f"{name}.bnn")


def test_it_is_seeded_and_leaves_its_inputs_and_torchs_state_alone():
    logits, state = LOGITS.copy(), torch.get_rng_state()
    calibrator = quick(logits)
    first = calibrator.predict(logits)
    for mode in (torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")):
        with mode():
            np.testing.assert_array_equal(calibrator.fit(logits, LABELS).predict(logits), first)
    assert not np.array_equal(quick(seed=1).predict(logits), first)
    assert (np.array_equal(logits, LOGITS), torch.equal(state, torch.get_rng_state())) == (True, True)
    np.testing.assert_allclose(calibrator.predict(logits[7:8]), first[7:8], atol=1e-6)


def test_a_fit_that_diverges_leaves_the_last_one_whole():
    calibrator = quick(form="plain")
    before = calibrator.predict(NEW)
    with pytest.raises(EnsbenchError, match="diverged in epoch 1"):
        calibrator.fit(abs(LOGITS) * 1e30, LABELS)
    np.testing.assert_array_equal(calibrator.predict(NEW), before)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: BNNLRCalibrator().predict(NEW), "not been fitted"),
        (lambda: BNNLRCalibrator(epoch=3), "Did you mean epochs?"),
        (lambda: BNNLRCalibrator(epochs=2.5), "epochs must be a whole number"),
        (lambda: BNNLRCalibrator(epochs=[1, [2, 3]]), "epochs must be a whole number"),
        (lambda: BNNLRCalibrator(lr=float("nan")), "lr must be a number"),
        (lambda: BNNLRCalibrator(epochs=(1, 2)), "one value each for every stage"),
        (lambda: BNNLRCalibrator(stop_at=26), "the schedule has 25"),
        (lambda: BNNLRCalibrator(preset="CIFAR10-VGG-16"), "Did you mean CIFAR10-VGG-19?"),
        (lambda: BNNLRCalibrator(preset="CIFAR10-VGG-19", form="residual"), "for the plain form"),
        (lambda: quick(layer_dim=10**9), "the limit is"),
        (lambda: quick(MC_samples=10**9), "the limit is"),
        (lambda: quick(LOGITS[:5], LABELS[:5]), "at least 10 examples"),
        (lambda: quick(LOGITS, LABELS + 1), "out of range"),
        (lambda: quick().predict(NEW[:, :3]), "have 3 classes, but the calibrator has 4"),
        (lambda: quick().predict(NEW, 0), "n_samples must be"),
        (lambda: BNNLRCalibrator().fit(LOGITS, LABELS, NEW), "both valid_logits and valid_labels"),
    ],
)
def test_bad_input_names_its_cause(call, words):
    with pytest.raises(EnsbenchError, match=words):
        call()
