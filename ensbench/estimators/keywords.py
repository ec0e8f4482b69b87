"""The `**kwargs` that bensemble's signatures accept and ignore."""

import warnings
from collections.abc import Iterable
from difflib import get_close_matches
from inspect import signature
from typing import Any

from ensbench.errors import EnsbenchError

SYNONYMS = {"lr": "learning_rate", "learning_rate": "lr", "epochs": "num_epochs", "num_epochs": "epochs"}
RESULT_NEUTRAL_NAMES = {"self", "kwargs", "verbose", "device"}


def check_unused_keywords(estimator: Any, keywords: Iterable[str]) -> None:
    """Raise for a misspelled or misplaced parameter, whose default would silently apply. Warn of any other keyword."""
    for keyword in keywords:
        owners = {
            name: owner
            for owner, function in (("the constructor", type(estimator)), ("fit", estimator.fit))
            for name in signature(function).parameters.keys() - RESULT_NEUTRAL_NAMES
        }
        name = SYNONYMS[keyword] if SYNONYMS.get(keyword) in owners else keyword
        if matches := get_close_matches(name, owners, n=1, cutoff=0.8):
            advice = f"pass {matches[0]}= to {owners[matches[0]]}"
            raise EnsbenchError(f"{type(estimator).__name__}: unexpected keyword {keyword!r}; {advice}")
        warnings.warn(f"ignoring the unknown keyword {keyword}", stacklevel=3)
