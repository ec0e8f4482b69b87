"""`ensbench eval`: from checkpoints to log-probs and logs, for each architecture."""

import warnings
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ensbench.data.catalog import open_dataset
from ensbench.engine.devices import device_name
from ensbench.engine.processes import on_ranks
from ensbench.engine.ranks import Ranks
from ensbench.engine.team import Team
from ensbench.errors import blaming
from ensbench.methods.catalog import find_method
from ensbench.methods.contract import Unsuitable
from ensbench.nets.catalog import find_architecture
from ensbench.nets.layers import describe_layers
from ensbench.options.benchmark import EvalOptions
from ensbench.pipeline.compatibility import find_caveats
from ensbench.pipeline.lineup import Member, line_up
from ensbench.pipeline.members import Predictions
from ensbench.pipeline.provenance import (
    announce,
    log_details,
    repeat_record,
    tuned_records,
)
from ensbench.pipeline.selection import select
from ensbench.pipeline.sources import SPLIT_SEED, Sources
from ensbench.pipeline.worker import Worker
from ensbench.scoring.inputs import as_logits
from ensbench.scoring.profile import ProfiledCurve
from ensbench.scoring.splits import default_splits
from ensbench.store.checkpoints import checkpoint_digest
from ensbench.store.files import check_name
from ensbench.store.log_probs import LogProbWriter, open_log_prob_writer
from ensbench.store.logs import AUGMENTED, Log, find_previous_log, write_log
from ensbench.terminal import progress, say


def evaluate(options: EvalOptions, **method_options: Any) -> Iterator[Log]:
    """Yields each architecture's log once it is written. `method_options` are the method's own fields."""
    return on_ranks(partial(evaluate_on, options=options, method_options=method_options), options.devices)


def evaluate_on(ranks: Ranks, options: EvalOptions, method_options: dict[str, Any]) -> Iterator[Log]:
    """Every rank calls it. Only the leader gets logs."""
    found = find_method(options.method)
    method = found.method(**method_options)
    asked = find_architecture(options.model) if options.model else None
    options = replace(options, fname=check_name(options.fname, "--fname"))
    dataset = open_dataset(options.dataset, options.data_path)
    dataset.name = check_name(dataset.name, "the data set's name")
    size = options.n_samples or (50 if dataset.name.lower() == "imagenet" else 100)

    skipped: list[str] = []
    # All are settled before any is evaluated, so that a missing --tag is not reported hours in.
    plans = ranks.from_leader(lambda: select(options, dataset, method, asked, skipped))
    evaluated = 0
    for spec, runs in plans:
        architecture = asked or find_architecture(spec)
        sources = Sources(method, found.source_digest, options, dataset, architecture, runs[0][0], ranks.device)
        if ranks.size > 1:
            ranks.agree(
                test_images=sources.dataset.test.digest,
                checkpoints=checkpoint_digest(runs[0][0].path),
                flags_or_version=[sources.setting_key, sources.method_key, options.seed, options.aug_test],
                method_options=asdict(sources.method),
            )
        first = sources.bare(Member(runs[0][0], repeat=1, turn=0, number=0))
        try:
            sources.method.check(first)
            fixed = sources.fixed_layers(first)
        except Unsuitable as problem:
            skipped.append(f"{architecture.name} ({problem})")
            continue
        evaluated += 1
        lineup = line_up(method, runs, sources.method.capacity(first), size, options.repeats, options.seed)
        del first  # or its checkpoint would stay in memory beside each later one
        team = Team(ranks, Worker(sources))
        if ranks.leads:
            with team:
                log = _evaluate(team, lineup, fixed)
            yield log
        else:
            team.serve()
    if not evaluated:
        raise Unsuitable(f"{method.name} cannot evaluate {'; '.join(skipped)}")
    for reason in skipped:
        say(f"skipped {reason}")


def _evaluate(team: Team[Worker], lineup: list[list[Member]], fixed: dict[str, str]) -> Log:
    sources = team.worker.sources
    options, dataset = sources.options, sources.dataset
    name = sources.method.name + AUGMENTED * options.aug_test
    announce(name, sources, lineup)
    precision = sources.precisions[0] + " checked against float32" * (sources.precision_mode == "auto")
    device = device_name(sources.device, team.ranks.size)
    say(f"  device: {device}, {precision}, batch size {sources.runner.batch_size}")
    caveats = find_caveats(sources.example, sources.architecture, dataset, sources.cache)
    for caveat in caveats.values():
        warnings.warn(f"{sources.example.path}: {caveat}", stacklevel=2)
    if fixed:
        say(f"  fixed across members: {describe_layers(fixed)}")
    predictions, tables, tuned, repeats = Predictions(team, lineup), [], [], []
    with (
        open_log_prob_writer(options.logits_dir or options.cache_dir) as writer,
        progress(f"{name} {sources.architecture.name}", predictions.missing()) as advance,
    ):
        stream = predictions.stream(advance)
        for repeat, members in enumerate(lineup, 1):
            curve = _score_repeat(predictions, members, stream)
            tables.append(curve.table().assign(repeat=repeat))
            repeats.append(repeat_record(predictions, members) | curve.profile())
            if sources.method.does("tune"):
                tuned += tuned_records(predictions, members)
            stem = f"logits_{dataset.name}-{sources.architecture.name}-{name}-{len(members)}-{repeat}"
            writer.add_array(stem, curve.mixture.log_probs())
        details = log_details(sources, lineup, predictions) | {"fixed_layers": list(fixed), "tuned": tuned}
        details |= {"caveats": caveats, "repeats": repeats}
        curves = pd.concat(tables, ignore_index=True)
        log = Log(dataset.name, sources.architecture.name, name, options.fname, curves, details)
        return _save_results(log, options.logs_dir, writer, dataset.test.labels)


def _save_results(log: Log, logs_directory: Path, writer: LogProbWriter, labels: np.ndarray) -> Log:
    """Returns the log under the name that it was written with."""
    previous = find_previous_log(logs_directory, log)
    replaceable = previous.details.get("log_probs", {}) if previous else {}
    files = writer.save_arrays(f"{log.dataset}-targets", labels, log.experiment.short_id, replaceable)
    if (directory := (writer.directory / next(iter(files))).parent) != writer.directory:
        say(f"  wrote log-probs and labels to {directory}, and kept another experiment's in {writer.directory}")
    log = replace(log, details=log.details | {"log_probs": files})
    say(f"  wrote {(path := write_log(logs_directory, log))}")
    return replace(log, fname=log.fname + path.stem.removeprefix(log.name), file=path)


def _score_repeat(predictions: Predictions, members: list[Member], stream: Iterator[np.ndarray]) -> ProfiledCurve:
    sources = predictions.sources
    curve = ProfiledCurve(sources.dataset.test.labels, splits=default_splits(sources.dataset.name), seed=SPLIT_SEED)
    all_alike = len({predictions.keys[member] for member in members}) == 1
    for log_probs in islice(stream, len(members)):
        if all_alike and curve.values:
            curve.add_copy()
        else:
            with blaming(sources.options.dataset):
                curve.add(as_logits(log_probs, "logits")[0])
    return curve
