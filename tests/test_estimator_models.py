"""The estimators on real architectures: transformers, final activations, normalized weights, dtypes and tuples."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

from ensbench import AnchoredBatchEnsemble, EnsbenchError, LaplaceApproximation, VariationalEnsemble, VariationalRenyi
from ensbench.estimators.linearisation import Linearisation
from ensbench.estimators.outputs import detect_activation
from ensbench.methods.batchens import RankOne
from ensbench.methods.vi import Variational
from ensbench.nets.kronecker import kronecker_factors
from ensbench.nets.layers import treatable_layers
from ensbench.nets.rank_one import member_weights
from ensbench.nets.stacked import run_looped, run_stacked, tile
from ensbench.nets.variational import draw_weights
from tests.helpers import table
from tests.test_estimators import Mixed, mlp

INPUTS = table(40)[0]
LABELS = (INPUTS[:, 0] > 0).long()
CLASSIFIERS = [VariationalEnsemble, VariationalRenyi, LaplaceApproximation]
each_estimator = pytest.mark.parametrize("estimator_type", [*CLASSIFIERS, AnchoredBatchEnsemble])


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


class Postprocessed(nn.Module):
    def __init__(self, network, function):
        super().__init__()
        self.network, self.function = network, function

    def forward(self, inputs):
        return self.function(self.network(inputs))


class PaddedTransformer(nn.Module):
    """Token 0 is padding, which selects nested tensors in evaluation mode."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(9, 8), nn.Linear(8, 2)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), 1)

    def forward(self, tokens):
        return self.head(self.encoder(self.embedding(tokens), src_key_padding_mask=tokens == 0).mean(1))


def create_tokens():
    return F.pad(torch.randint(1, 9, (40, 4)), (0, 1))


def fit_estimator(estimator_type, model, inputs=INPUTS):
    estimator = estimator_type(model)
    estimator.fit((inputs, LABELS.float() if estimator_type is AnchoredBatchEnsemble else LABELS), None, 2)
    return estimator


def get_drawn_members(estimator, inputs):
    return estimator.members(inputs, 3, **{"linearised": False} if type(estimator) is LaplaceApproximation else {})


def assert_members_match_models(estimator, inputs, tolerance=1e-4):
    members = get_drawn_members(estimator, inputs)
    expected = torch.stack([model(inputs) for model in estimator.sample_models(3)])
    torch.testing.assert_close(members, expected.to(members), rtol=tolerance, atol=tolerance)
    assert not torch.equal(members[0], members[1])


def assert_round_trip(estimator, model, inputs=INPUTS):
    estimator.save("saved.pt")
    loaded = type(estimator).load("saved.pt", model)
    torch.testing.assert_close(loaded.predict(inputs), estimator.predict(inputs), rtol=0, atol=0)
    torch.testing.assert_close(get_drawn_members(loaded, inputs), get_drawn_members(estimator, inputs), rtol=0, atol=0)
    return loaded


@each_estimator
def test_transformer_members_match_plain_models_without_a_fallback(estimator_type, capsys):
    model, tokens = PaddedTransformer(), create_tokens()
    model.head.requires_grad_(False)
    estimator = fit_estimator(estimator_type, model, tokens)
    assert_members_match_models(estimator, tokens)
    assert estimator.predict(tokens)[0].isfinite().all()
    assert [name.rpartition(".")[2] for name in estimator.layers] == ["linear1", "linear2"]
    assert "at a time" not in capsys.readouterr().err
    assert model.encoder.use_nested_tensor


@pytest.mark.parametrize("recipe_type", [Variational, RankOne])
@torch.no_grad()
def test_benchmark_members_change_a_transformers_linear_layers(recipe_type):
    plain, inputs = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True).eval(), torch.randn(3, 5, 8)
    arguments = {"beta": 1, "log_sigma": -1} if recipe_type is Variational else {}
    trained = recipe_type(epochs=1, lr=1, wd=1, **arguments).trained_form(deepcopy(plain), inputs)
    state, original = getattr(trained, "network", trained).state_dict(), plain(inputs)
    plain.load_state_dict(draw_weights(state) if arguments else member_weights(state, 1), strict=False)
    fused = plain(inputs)
    torch.testing.assert_close(fused, plain.train()(inputs))
    assert (fused - original).abs().mean() > 0.01
    outputs = []
    for is_training in (False, True):
        torch.manual_seed(0)
        outputs.append(trained.train(is_training)(inputs))
    torch.testing.assert_close(*outputs)


def test_kronecker_factors_of_a_transformer_do_not_depend_on_its_mode():
    model, tokens = PaddedTransformer().eval(), create_tokens()
    layers, results = treatable_layers(model, tokens), []
    for is_training in (False, True):
        factors = kronecker_factors(model.train(is_training), layers, [(tokens, LABELS)], F.cross_entropy)
        results.append([vars(layer_factors) for layer_factors in factors.values()])
    assert [factors["rows"] for factors in results[0]] == [40, 200, 200]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@each_estimator
def test_a_model_that_mixes_examples_falls_back_to_a_loop(estimator_type, capsys):
    estimator = fit_estimator(estimator_type, Postprocessed(mlp(2), lambda outputs: outputs - outputs.mean(0)))
    assert_members_match_models(estimator, INPUTS)
    messages = capsys.readouterr().err
    assert messages.count("running members one at a time") == 1
    assert ("linearising one example at a time" in messages) == (estimator_type is LaplaceApproximation)


def test_looped_fallbacks_equal_the_fast_paths():
    images, estimator = torch.randn(40, 3, 8, 8), LaplaceApproximation(Mixed())
    estimator.fit((images, LABELS), prior_precision=30)
    model, layers = estimator.model, estimator.layers
    arguments = (model, layers, estimator._stacks(range(3)), tile(images[:4], 3))
    torch.testing.assert_close(run_looped(*arguments), run_stacked(*arguments))
    linearisation = Linearisation(model, model, layers, estimator.sampling_factors, 30)
    expected = linearisation.compute_looped_moments(images[:3])
    torch.testing.assert_close(linearisation.compute_batched_moments(images[:3]), expected)


@pytest.mark.parametrize("estimator_type", CLASSIFIERS)
@pytest.mark.parametrize(
    "activation",
    [nn.Softmax(1), lambda logits: F.log_softmax(logits, -1), lambda logits: logits.exp() / logits.exp().sum(1, True)],
)
def test_a_final_softmax_gives_the_predictions_of_the_logits(estimator_type, activation):
    estimator = fit_estimator(estimator_type, Postprocessed(mlp(3), activation))
    expected = fit_estimator(estimator_type, mlp(3)).predict(INPUTS, 2000)[0]
    torch.testing.assert_close(estimator.predict(INPUTS, 2000)[0], expected, rtol=0, atol=0.02)
    assert_round_trip(estimator, Postprocessed(mlp(3), activation))


@pytest.mark.parametrize(
    ("output_count", "function", "expected"),
    [
        (3, lambda logits: logits.softmax(1) + 1e-4, "softmax"),
        (1000, lambda logits: logits.softmax(1) + 1e-4, "softmax"),
        (3, lambda logits: logits.softmax(1).clamp(1e-4, 1 - 1e-4), "softmax"),
        (3, lambda logits: (logits.softmax(1) + 1e-4).log(), "log-softmax"),
        (1, lambda logits: logits.sigmoid() * 0.998 + 0.001, "sigmoid"),
        (1, lambda logits: F.pad(logits, (1, 0)).softmax(1)[:, 1], "sigmoid"),
        (2, lambda logits: logits.sigmoid(), "sigmoid"),
        (1, lambda logits: logits / 10 + 0.5, None),  # logits that lie in [0, 1]
        (2, lambda logits: logits / 1000 + 0.5, None),  # and also sum to 1
    ],
)
def test_activations_are_detected_from_the_outputs(output_count, function, expected):
    assert detect_activation(Postprocessed(mlp(output_count), function), INPUTS) == expected


@pytest.mark.parametrize(
    "function",
    [nn.Identity(), torch.squeeze, nn.Sigmoid(), lambda z: z.sigmoid().flatten(), lambda z: 1 / (1 + (-z).exp())],
)
def test_laplace_treats_one_output_as_two_classes(function):
    estimator = fit_estimator(LaplaceApproximation, Postprocessed(mlp(), function))
    expected = fit_estimator(LaplaceApproximation, Postprocessed(mlp(), lambda logits: F.pad(logits, (1, 0))))
    for linearised in (True, False):
        actual = estimator.predict(INPUTS, linearised=linearised)
        torch.testing.assert_close(actual, expected.predict(INPUTS, linearised=linearised), rtol=0, atol=1e-4)
    assert assert_round_trip(estimator, Postprocessed(mlp(), function)).predict(INPUTS[:1])[0].shape == (1, 2)


@pytest.mark.parametrize(
    ("create_estimator", "activation", "name"),
    [
        (LaplaceApproximation, torch.sigmoid, "sigmoid"),
        (VariationalRenyi, nn.Sigmoid(), "sigmoid"),
        (AnchoredBatchEnsemble, torch.sigmoid, "sigmoid"),
        (AnchoredBatchEnsemble, nn.LogSoftmax(1), "log-softmax"),
        (lambda model: VariationalEnsemble(model, nn.CrossEntropyLoss()), nn.Softmax(1), "softmax"),
        (lambda model: VariationalEnsemble(model, nn.NLLLoss()), nn.Softmax(1), "softmax"),
        (lambda model: VariationalEnsemble(model, nn.BCEWithLogitsLoss()), torch.sigmoid, "sigmoid"),
    ],
)
def test_an_activation_that_contradicts_the_likelihood_is_named(create_estimator, activation, name):
    with pytest.raises(EnsbenchError, match=f"ends in a {name}"):
        fit_estimator(create_estimator, Postprocessed(mlp(2), activation))


@each_estimator
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "normalize",
    [nn.utils.weight_norm, nn.utils.spectral_norm, parametrizations.weight_norm, parametrizations.spectral_norm],
)
def test_normalized_layers_become_random_and_the_given_model_is_unchanged(estimator_type, normalize):
    def create_model():
        return nn.Sequential(normalize(nn.Linear(3, 8)), nn.ReLU(), normalize(nn.Linear(8, 2)))

    model = create_model()
    model(INPUTS).sum().backward()
    expected = model.eval()(INPUTS)
    estimator = fit_estimator(estimator_type, model)
    assert [name.removeprefix("network.") for name in estimator.layers] == ["0", "2"]
    assert_members_match_models(estimator, INPUTS)
    assert_round_trip(estimator, create_model())
    assert torch.equal(model(INPUTS), expected)
    if estimator_type is LaplaceApproximation:
        torch.testing.assert_close(estimator.members(INPUTS, 1, temperature=0)[0], expected)


@pytest.mark.parametrize("normalize", [nn.utils.spectral_norm, parametrizations.spectral_norm])
def test_training_keeps_a_spectral_norm_where_another_layer_can_be_random(normalize):
    model = nn.Sequential(normalize(nn.Linear(3, 8)), nn.ReLU(), nn.Linear(8, 2))
    estimator = VariationalEnsemble(model, learning_rate=0.03)
    estimator.fit((INPUTS, LABELS), epochs=30)
    (sampled,) = assert_round_trip(estimator, model).sample_models(1)
    sampled(INPUTS)
    assert list(estimator.layers) == ["2"]
    assert torch.linalg.matrix_norm(sampled[0].weight, 2).item() == pytest.approx(1, abs=0.05)


@each_estimator
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_sampled_models_keep_the_models_dtype(estimator_type, dtype):
    inputs = INPUTS.to(dtype)
    estimator = fit_estimator(estimator_type, mlp(2).to(dtype), inputs)
    assert estimator.predict(inputs)[0].dtype == torch.promote_types(dtype, torch.float32)
    assert_members_match_models(assert_round_trip(estimator, mlp(2)), inputs, max(8 * torch.finfo(dtype).eps, 1e-9))


class HalfInputs(nn.Sequential):
    def forward(self, inputs):
        return super().forward(inputs.half())


@each_estimator
def test_a_half_precision_model_may_cast_its_inputs(estimator_type):
    model = HalfInputs(*mlp(2)).half()
    assert_members_match_models(assert_round_trip(fit_estimator(estimator_type, model), model), INPUTS, 0.01)


def test_a_cast_that_the_conversion_to_float32_breaks_is_named():
    model = Postprocessed(mlp(2).half(), lambda outputs: outputs @ torch.eye(2).half())
    with pytest.raises(EnsbenchError, match=r"converts a torch\.float16 model to float32"):
        fit_estimator(LaplaceApproximation, model)


@pytest.mark.parametrize(("likelihood", "output_count"), [("classification", 2), ("regression", 1)])
def test_laplace_takes_a_model_that_uses_autocast(likelihood, output_count):
    class Autocast(nn.Sequential):
        def forward(self, inputs):
            with torch.autocast("cpu", torch.bfloat16):
                return super().forward(inputs)

    network, predictions = mlp(output_count), []
    for model in (Autocast(*network), network):
        estimator = LaplaceApproximation(model, likelihood=likelihood)
        estimator.fit((INPUTS, LABELS), prior_precision=1)
        predictions.append(estimator.predict(INPUTS))
    torch.testing.assert_close(*predictions, rtol=0.05, atol=0.02)


@pytest.mark.parametrize(
    "create_estimator", [VariationalEnsemble, lambda model: LaplaceApproximation(model, likelihood="regression")]
)
def test_sparse_embeddings_give_the_predictions_of_dense_ones(create_estimator):
    model, tokens, predictions = nn.Sequential(nn.EmbeddingBag(9, 4), nn.Linear(4, 1)), create_tokens(), []
    for is_sparse in (True, False):
        model[0].sparse = is_sparse
        predictions.append(fit_estimator(create_estimator, model, tokens).predict(tokens))
    torch.testing.assert_close(*predictions)


def test_laplace_works_in_inference_mode():
    model = mlp(2)
    with torch.inference_mode():
        actual = fit_estimator(LaplaceApproximation, model).predict(INPUTS)
    torch.testing.assert_close(actual, fit_estimator(LaplaceApproximation, model).predict(INPUTS))


@each_estimator
@pytest.mark.parametrize("wrap", [lambda logits: (logits, logits.sum()), lambda logits: {"logits": logits}])
def test_wrapped_outputs_give_the_same_predictions(estimator_type, wrap):
    actual, expected = (fit_estimator(estimator_type, model) for model in (Postprocessed(mlp(2), wrap), mlp(2)))
    torch.testing.assert_close(actual.predict(INPUTS), expected.predict(INPUTS))


def test_an_ensemble_takes_a_pair_of_means_and_variances():
    models = (Postprocessed(mlp(2), lambda outputs: outputs.unbind(1)), mlp(2))
    torch.testing.assert_close(*(fit_estimator(AnchoredBatchEnsemble, model).predict(INPUTS) for model in models))


def test_an_output_without_logits_is_named():
    with pytest.raises(EnsbenchError, match=r"got keys \['scores'\]"):
        fit_estimator(LaplaceApproximation, Postprocessed(mlp(2), lambda logits: {"scores": logits}))
