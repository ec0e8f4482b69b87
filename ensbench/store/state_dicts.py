"""Locate a network's state dict among the tensors of a checkpoint, whichever containers and wrappers hold it."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ensbench.errors import EnsbenchError
from ensbench.store.weights import Weights, weights_digest

Shapes = Mapping[str, tuple[int, ...] | None]  # None for a lazy parameter

EMA_KEYS = ("state_dict_ema", "model_ema")  # timm's `load_state_dict` prefers these, in this order
CONTAINER_KEYS = (*EMA_KEYS, "state_dict", "model_state", "model_state_dict", "model", "net")
# Inserted at any depth by DataParallel, torch.compile, FSDP, activation checkpointing, Lightning Fabric and Opacus.
WRAPPER_NAMES = frozenset(
    ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module", "_module")
)
# Training state that can be registered on the network itself: losses, metrics, and the counters of the profiler thop.
TRAINING_STATE_KEY = re.compile(
    r"(\w*_)?(criteri(on|a)|loss(es)?|metrics?|acc(uracy)?|f1|auroc|class_weights?|optimizer|n_averaged)(_\w*)?(\..*)?"
    r"|(.*\.)?total_(ops|params)"
)


@dataclass(frozen=True)
class Selection:
    weights: Weights  # under the network's keys
    description: str = ""  # empty unless the choice is one that the user should see


@dataclass(frozen=True)
class SavedTensors:
    """Every tensor of a file under its dotted path, such as `state_dict.module.fc.weight`."""

    tensors: Weights
    containers: tuple[str, ...]  # the prefixes of the known containers that are present, by priority; then ""

    @classmethod
    def from_content(cls, content: Any) -> SavedTensors:
        tensors = dict(_iterate_tensors(content, "", set()))
        nested = (f"{key}." for key in CONTAINER_KEYS if isinstance(content, Mapping) and key in content)
        return cls(tensors, (*(prefix for prefix in nested if any(key.startswith(prefix) for key in tensors)), ""))

    def restrict(self, key: str) -> SavedTensors:
        """Only the tensors under the dotted path `key`."""
        tensors = {name: tensor for name, tensor in self.tensors.items() if name.startswith(f"{key}.")}
        if not tensors:
            found = ", ".join(list(dict.fromkeys(_truncate_key(name, key) for name in self.tensors))[:10])
            raise EnsbenchError(f"has no state dict under the key {key!r}; it has {found}")
        return SavedTensors(tensors, (f"{key}.",))

    def get_default_weights(self) -> Weights:
        """The first container's tensors, for when the network is not known."""
        prefix = self.containers[0]
        return {key.removeprefix(prefix): tensor for key, tensor in self.tensors.items() if key.startswith(prefix)}

    def select(self, expected: Shapes | None) -> Selection:
        """The state dict that fits `expected` best, which need not fit it exactly. A tie is an error."""
        if expected is None:
            prefix, weights = self.containers[0], self.get_default_weights()
            return Selection(weights, self._describe(prefix, {prefix + key for key in weights}))
        wrappers = WRAPPER_NAMES - {name for key in expected for name in key.split(".")[:-1]}
        candidates = {
            prefix: self._map_keys(prefix, expected, wrappers) for prefix in self._find_prefixes(expected, wrappers)
        }
        costs = {prefix: self._compute_cost(prefix, keys, expected) for prefix, keys in candidates.items()}
        best, *tied = (prefix for prefix, cost in costs.items() if cost == min(costs.values()))
        weights = {key: self.tensors[saved_key] for key, saved_key in candidates[best].items()}
        for prefix in tied if costs[best][0] == 0 else ():
            alternative = {key: self.tensors[saved_key] for key, saved_key in candidates[prefix].items()}
            if weights_digest(weights) != weights_digest(alternative):
                first, second = (name.rstrip(".") or "the top level" for name in (best, prefix))
                raise EnsbenchError(
                    f"holds different weights for this network under {first} and {second}: "
                    f"choose with --checkpoints FILE:KEY, such as FILE:{(best or prefix).rstrip('.')}"
                )
        return Selection(weights, self._describe(best, set(candidates[best].values())))

    def _find_prefixes(self, expected: Shapes, wrappers: frozenset[str]) -> list[str]:
        """The prefixes under which at least half as many expected keys occur as under the best one."""
        counts: Counter[str] = Counter()
        for key in self.tensors:
            names = key.split(".")
            for index, name in enumerate(names):
                if name not in wrappers and _join_key(names[index:], wrappers) in expected:
                    counts[".".join([*names[:index], ""])] += 1
        threshold = max(counts.values(), default=0) / 2
        return [prefix for prefix, count in counts.items() if count >= threshold] or [self.containers[0]]

    def _map_keys(self, prefix: str, expected: Shapes, wrappers: frozenset[str]) -> dict[str, str]:
        """From the network's key to the saved key, for the tensors under `prefix`."""
        keys: dict[str, str] = {}
        for saved_key in (key for key in self.tensors if key.startswith(prefix)):
            names = saved_key.removeprefix(prefix).split(".")
            key = _join_key(names, wrappers)
            if key in expected and names[0] in wrappers:  # belongs to the candidate with the longer prefix
                continue
            if key in expected or not TRAINING_STATE_KEY.fullmatch(key):
                keys[saved_key if key in keys else key] = saved_key  # a duplicate remains an extra key
        return keys

    def _compute_cost(self, prefix: str, keys: dict[str, str], expected: Shapes) -> tuple[int, int, int, int]:
        """Counts of missing keys, of extra keys inside the network and of wrong shapes; then the container's index."""
        children = {key.partition(".")[0] for key in expected}
        return (
            sum(key not in keys and not key.endswith("num_batches_tracked") for key in expected),
            sum(key not in expected and key.partition(".")[0] in children for key in keys),
            sum(expected.get(key) not in (None, self.tensors[saved_key].shape) for key, saved_key in keys.items()),
            next((index for index, container in enumerate(self.containers) if prefix.startswith(container)), 0),
        )

    def _describe(self, prefix: str, used_keys: set[str]) -> str:
        is_ema = prefix.partition(".")[0] in EMA_KEYS
        ignored = dict.fromkeys(_truncate_key(key, prefix) for key in self.tensors if key not in used_keys)
        if not (is_ema or ignored):
            return ""
        source = (prefix.rstrip(".") or "the top level") + " (the moving average, as timm loads it)" * is_ema
        return source + f"; not used: {', '.join([*ignored][:6])}{', …' * (len(ignored) > 6)}" * bool(ignored)


def get_shapes(state_dict: Mapping[str, Tensor]) -> Shapes:
    return {key: None if is_lazy(value) else tuple(getattr(value, "shape", ())) for key, value in state_dict.items()}


def _iterate_tensors(value: Any, key: str, visited: set[int]) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        if key and value.layout == torch.strided:
            yield key, value
    elif isinstance(value, Mapping | list | tuple) and id(value) not in visited:
        visited.add(id(value))
        for name, child in value.items() if isinstance(value, Mapping) else enumerate(value):
            if isinstance(name, str | int):
                yield from _iterate_tensors(child, f"{key}.{name}" if key else str(name), visited)


def _join_key(names: list[str], wrappers: frozenset[str]) -> str:
    return ".".join([*(name for name in names[:-1] if name not in wrappers), names[-1]])


def _truncate_key(key: str, prefix: str) -> str:
    """`key` up to its first component that `prefix` does not share."""
    names, prefix_names = key.split("."), prefix.split(".")
    index = next((index for index, pair in enumerate(zip(names, prefix_names, strict=False)) if pair[0] != pair[1]), 0)
    return ".".join(names[: index + 1])
