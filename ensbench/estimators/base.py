"""What the estimators of a user's own model share: their copy of it, members, and saving."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from operator import itemgetter
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ensbench.engine.devices import find_device
from ensbench.engine.seeding import seeded, trying
from ensbench.errors import EnsbenchError, NotFitted, checked_number, first_line
from ensbench.estimators.batches import Batches, as_tensor, column_names
from ensbench.estimators.model_copy import (
    HALF_DTYPES,
    SPECTRAL_NORM,
    WEIGHT_NORM,
    convert_to_float32,
    convert_to_half,
    copy_model,
    disable_sparse_gradients,
    find_normalized_layers,
    fold_normalization,
)
from ensbench.estimators.outputs import OutputFormat, convert_to_logits
from ensbench.hashing import derive_seed
from ensbench.nets.attention import disable_fused_transformers
from ensbench.nets.layers import Layer, fixed_layers, treatable_layers
from ensbench.nets.stacked import Stacks, get_batch_outputs, get_plain_type, run_looped, run_stacked, set_weights, tile
from ensbench.store.estimators import open_estimator, save_estimator
from ensbench.terminal import say

VALUES_IN_PASS, MOST_WEIGHTS_DRAWN = 1 << 17, 1 << 24  # of inputs, and of weights, for all the members of one pass


class Estimator(ABC):
    """`model` is a copy. Member m depends on the seed and m alone, so predictions in parts agree."""

    _added: ClassVar[tuple[str, ...]] = ()  # the parameters that it gives a layer, which a sampled model lacks

    def __init__(self, model: nn.Module, seed: int) -> None:
        if not isinstance(model, nn.Module) or next(model.parameters(), None) is None:
            raise EnsbenchError(f"the model must be a torch.nn.Module with parameters, not {type(model).__name__}")
        with torch.inference_mode(False):  # or the copy could never require gradients
            self.model, self.seed = copy_model(model), checked_number("seed", seed, int, 0)
        disable_fused_transformers(self.model)
        disable_sparse_gradients(self.model)
        # Variances and Adam's moments underflow in half precision, so only `sample_models` returns to it.
        self._half_dtype = next((item.dtype for item in self.model.parameters() if item.dtype in HALF_DTYPES), None)
        if self._half_dtype:
            convert_to_float32(self.model)
        if not any(parameter.requires_grad for parameter in self.model.parameters()):
            self.model.requires_grad_()  # frozen as a whole for inference, and not to keep a part fixed
        self.is_fitted = False
        # Without a `val_loader`, `fit` holds out rows or corrects the noise. A caller that cross-validates clears this.
        self.estimates_test_error = True
        self._column_names: list[str] | None = None
        self.layers: dict[str, Layer] = {}  # in which members differ
        self._handed_out = 0
        self._folded_layers: list[str] = []  # whose normalization became a plain weight
        self._output_format: OutputFormat | None = None
        self._is_stacking_exact: bool | None = None  # None until `_check_stacking` has run

    @property
    def _like(self) -> Tensor:
        return next(self.model.parameters())

    @property
    def device(self) -> torch.device:
        return self._like.device

    @property
    def fixed_layers(self) -> list[str]:
        """The modules with parameters that are the same in all members, such as batch norm."""
        return list(fixed_layers(self.model, self.layers))

    def to(self, device: str | torch.device) -> Self:
        self.model.to(find_device(str(device)))
        return self

    @contextmanager
    def _working(self, *purpose: str) -> Iterator[None]:
        """Seeded, and whatever modes the caller is in."""
        own = torch.inference_mode(False), torch.autocast(self.device.type, enabled=False)
        with seeded(self.device, derive_seed(self.seed, *purpose)), own[0], own[1]:
            yield

    @contextmanager
    def _fitting(self) -> Iterator[None]:
        """A fit that fails leaves the estimator as it was."""
        with self._working("fit"), torch.enable_grad():
            memo: dict[int, Any] = {}
            copy_model(self.model, memo)
            before, self._is_stacking_exact = deepcopy(vars(self), memo), None
            try:
                yield
            except Exception:
                vars(self).update(before)
                raise
        self.is_fitted, self._handed_out = True, 0

    def _require_fitted(self) -> None:
        if not self.is_fitted:
            raise NotFitted(f"the {type(self).__name__} has not been fitted: call fit first")

    @property
    def _data_like(self) -> Tensor:
        """A tensor of the device and type that data are brought to."""
        return self._like

    def _batches(self, data: Any, what: str = "train_loader") -> Batches:
        if what != "train_loader" and isinstance(data, tuple | list) and len(data) == 2:
            data = (self._by_name(data[0]), data[1])
        batches = Batches(data, self._data_like, what, floats=self._takes_floats)
        self._column_names = batches.columns if what == "train_loader" else self._column_names
        return batches

    def _by_name(self, X: Any) -> Any:
        """A data frame's columns in the order of those that it was fitted on."""
        own, given = self._column_names, column_names(X)
        if own is None or given is None or own == given:
            return X
        if lacking := [name for name in own if name not in given]:
            raise EnsbenchError(f"the inputs have no column {lacking[0]!r}")
        return X.iloc[:, [given.index(name) for name in own]]

    @property
    def _takes_floats(self) -> bool:
        """Whole numbers are then measurements, and not tokens."""
        return not any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in self.model.modules())

    def _inputs(self, X: Any) -> Tensor:
        self._require_fitted()
        return self._converted(X)

    def _converted(self, X: Any) -> Tensor:
        x = as_tensor(self._by_name(X), self._data_like, "the inputs")
        return x.to(self._data_like) if self._takes_floats else x

    def _compute_outputs(self, inputs: Tensor) -> Tensor:
        """Return [examples, outputs, …], in the model's own shape. A classifier's outputs are logits."""
        return self._convert_outputs(get_batch_outputs(self.model(inputs), len(inputs)))

    def _convert_outputs(self, outputs: Tensor) -> Tensor:
        """Return a classifier's logits, in the parameters' dtype even if `forward` uses autocast."""
        dtype = torch.promote_types(outputs.dtype, self._like.dtype)
        return convert_to_logits(outputs.to(dtype), self._output_format)

    def _outputs(self, x: Tensor) -> Tensor:
        """[examples, outputs]."""
        return self._compute_outputs(x).flatten(1)

    @contextmanager
    def _explain_errors(self, inputs: Tensor) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            message = f"the model fails on inputs of shape {[*inputs.shape]} ({first_line(error)})"
            if self._half_dtype and re.search("Half|BFloat16", str(error)):
                message += (
                    f". The estimator converts a {self._half_dtype} model to float32: in forward, cast to a "
                    "parameter's dtype, as in x.to(self.weight.dtype), and not to a fixed dtype"
                )
            raise EnsbenchError(message) from error

    @torch.no_grad()
    def _trial(self, x: Tensor) -> Tensor:
        self.model.eval()
        with self._explain_errors(x):
            return self._outputs(x.clone())

    def _treatable(self, x: Tensor) -> dict[str, Layer]:
        """Spectral normalization is a constraint on training, so it is folded only if no other layer is treatable."""
        for types in (WEIGHT_NORM, WEIGHT_NORM + SPECTRAL_NORM):
            self._fold_layers(find_normalized_layers(self.model, types))
            if layers := treatable_layers(self.model.eval(), x):
                return layers
        raise EnsbenchError("the model has no nn.Linear or nn.Conv2d layer that can be treated")

    def _fold_layers(self, names: list[str]) -> None:
        for name in names:
            fold_normalization(self.model.get_submodule(name))
        self._folded_layers = self._folded_layers + names

    def _named(self, names: Sequence[str]) -> dict[str, Layer]:
        return {name: cast(Layer, self.model.get_submodule(name)) for name in names}

    def _seeds(self, numbers: Sequence[int]) -> list[int]:
        return [derive_seed(self.seed, "member", number) for number in numbers]

    @abstractmethod
    def _stacks(self, numbers: Sequence[int]) -> Stacks:
        """The weights of these members."""

    def _plain(self) -> nn.Module:
        model = copy_model(self.model)
        for layer in map(model.get_submodule, self.layers):
            for key in self._added:
                layer._parameters.pop(key, None)
            layer.__class__ = get_plain_type(layer)
        return model

    def members(self, X: Any, n_samples: int = 100) -> Tensor:
        """Each member's outputs, [members, examples, outputs]. A classifier's are logits, for `score_curve`."""
        return self._run(self._inputs(X), range(checked_number("n_samples", n_samples, int, 1)))

    @torch.no_grad()
    def _check_stacking(self, inputs: Tensor) -> None:
        """Compare one stacked pass with plain modules, once for each fit. `_run_members` loops if they differ."""
        if self._is_stacking_exact is not None:
            return

        def add_perturbed_copy(stack: Tensor) -> Tensor:  # a narrow posterior's own draws would hide a difference
            return torch.cat([stack, stack * (1 + 0.3 * torch.randn_like(stack))])

        inputs, plain, outputs = inputs[:4], self._plain().eval(), []
        with trying(self.device):
            stacks = tree_map_only(Tensor, add_perturbed_copy, self._stacks([0]))
            for index in range(2):
                set_weights(plain, tree_map_only(Tensor, itemgetter(slice(index, None)), stacks))
                outputs.append(get_batch_outputs(plain(inputs.clone()), len(inputs)))
            expected = torch.stack(outputs)
            rounding = 100 * torch.finfo(expected.dtype).eps * expected.abs().max()
            tolerance = 1e-3 * (expected[0] - expected[1]).abs().max() + rounding
            try:
                actual = run_stacked(self.model.eval(), self.layers, stacks, tile(inputs, 2))
                difference = (actual - expected).abs().max()
                reason = f"differs from plain modules by {difference:.3g}" if difference > tolerance else None
            except RuntimeError as error:
                reason = f"fails ({first_line(error)})"
        if reason:
            say(f"{type(self).__name__}: running members one at a time, because the stacked forward pass {reason}")
        self._is_stacking_exact = reason is None

    def _run_members(self, stacks: Stacks, tiled_inputs: Tensor) -> Tensor:
        """Return [members, examples, outputs, …] from one batch for each member, after `_check_stacking`."""
        run = run_stacked if self._is_stacking_exact else run_looped
        outputs = run(self.model, self.layers, stacks, tiled_inputs)
        return self._convert_outputs(outputs.flatten(0, 1)).unflatten(0, outputs.shape[:2])

    def _run(self, x: Tensor, numbers: range, *, flatten: bool = True, **options: Any) -> Tensor:
        rows = max(min(len(x), VALUES_IN_PASS // x[0].numel()), min(len(x), 16))
        weights = sum(layer.weight.numel() for layer in self.layers.values())
        step = max(min(VALUES_IN_PASS // (rows * max(x[0].numel(), 8)), MOST_WEIGHTS_DRAWN // weights), 1)
        self.model.eval()
        blocks = []
        with self._working("predict"), torch.no_grad(), self._explain_errors(x):
            self._check_stacking(x)
            for group in (numbers[first : first + step] for first in range(0, len(numbers), step)):
                stacks = self._stacks(group, **options)
                parts = [self._run_members(stacks, tile(part, len(group))) for part in x.split(rows)]
                blocks.append(torch.cat(parts, 1))
        return torch.cat(blocks).flatten(2) if flatten else torch.cat(blocks)

    def _next_numbers(self, count: int) -> range:
        self._require_fitted()
        first = self._handed_out
        self._handed_out += checked_number("n_models", count, int, 0)
        return range(first, self._handed_out)

    def sample_models(self, n_models: int = 10) -> list[nn.Module]:
        """Plain, deterministic modules in evaluation mode. Each call gives new ones; the first gives `members`' own."""
        return [self._model(number) for number in self._next_numbers(n_models)]

    @torch.no_grad()
    def _model(self, number: int, **options: Any) -> nn.Module:
        model = self._plain().eval()
        set_weights(model, self._stacks([number], **options))
        if self._half_dtype:
            convert_to_half(model, self._half_dtype)
        return model.requires_grad_(False)

    @abstractmethod
    def _settings(self) -> dict[str, Any]:
        """The constructor's keywords."""

    def _state(self) -> dict[str, Any]:
        """What `_restore` needs, beside the model's state dict."""
        return {}

    @abstractmethod
    def _restore(self, state: dict[str, Any]) -> None:
        """Give the model the form whose state dict was saved. `layers` is set."""

    def save(self, path: Path | str) -> None:
        """One file, without the training data and without the model's code."""
        self._require_fitted()
        state = {"state_dict": dict(self.model.state_dict()), "layers": list(self.layers), **self._state()}
        state |= {"dtype": self._like.dtype, "columns": self._column_names}
        state |= {"half_dtype": self._half_dtype, "folded": self._folded_layers, "output_format": self._output_format}
        state["frozen"] = [name for name, parameter in self.model.named_parameters() if not parameter.requires_grad]
        content = {"settings": self._settings() | {"seed": self.seed}, **tree_map_only(Tensor, Tensor.cpu, state)}
        save_estimator(path, type(self).__name__, content)

    @classmethod
    def load(
        cls, path: Path | str, model: nn.Module | None = None, *, device: str | torch.device | None = None, **given: Any
    ) -> Self:
        """`model` is any network of the architecture that the estimator was made from, if it was made from one."""
        chosen = None if device is None else find_device(str(device))
        with open_estimator(path, cls.__name__) as state:
            if model is None and not state["settings"].get("layer_sizes"):
                raise EnsbenchError("holds no code, so load needs a model of the same architecture")
            own = copy_model(model).to(state["dtype"]) if isinstance(model, nn.Module) else model
            estimator = cls(own, **state["settings"] | given)  # type: ignore[arg-type]
            estimator._half_dtype, estimator._output_format = state.get("half_dtype"), state.get("output_format")
            if state["dtype"] in HALF_DTYPES:  # it computed in that dtype, and must predict as it did
                convert_to_half(estimator.model, state["dtype"])
            elif estimator._half_dtype and state["dtype"] == torch.float32:
                convert_to_float32(estimator.model)
            try:
                estimator._fold_layers(state.get("folded", []))
                estimator.layers = estimator._named(state["layers"])
                estimator._restore(state)
                estimator.model.load_state_dict(state["state_dict"])
            except (AttributeError, RuntimeError) as problem:
                raise EnsbenchError(f"is of another architecture ({' '.join(str(problem).split())[:200]})") from problem
            for name, parameter in estimator.model.eval().named_parameters():
                parameter.requires_grad_(name not in state["frozen"])
            estimator.is_fitted, estimator._column_names = True, state["columns"]
        return estimator.to(chosen or estimator.device)
