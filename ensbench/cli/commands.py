"""Each subcommand: parse its flags, call the pipeline, print the result."""

import json
import os
import re
from collections.abc import Sequence
from math import inf

from ensbench.cli.flags import parse
from ensbench.engine.server import fresh_context
from ensbench.errors import EnsbenchError
from ensbench.options.benchmark import CacheOptions, EvalOptions, ScoreOptions, TrainOptions
from ensbench.options.regression import RegressOptions
from ensbench.options.report import ReportOptions
from ensbench.options.study import DemoOptions, StatusOptions, StudyOptions
from ensbench.terminal import complain, counted, print_table, say
lazy from ensbench.cli import calibrate
lazy from ensbench.methods.catalog import find_method
lazy from ensbench.methods.contract import Method
lazy from ensbench.pipeline.evaluate import evaluate
lazy from ensbench.pipeline.regression import jobs
lazy from ensbench.pipeline.score import score
lazy from ensbench.pipeline.train import train
lazy from ensbench.report.baselines import baseline_in_folder
lazy from ensbench.report.printed import format_curve, get_curve_records, regression_table
lazy from ensbench.report.report import Report
lazy from ensbench.store.eviction import contents, evict
lazy from ensbench.study.commands import demo, status, study

MOST_REPORT_PROCESSES = 8


def _method(arguments: Sequence[str], *, for_training: bool = False) -> type[Method] | None:
    """The method, if it comes first as usual, so that its own flags can be offered."""
    if not arguments or arguments[0].startswith("-"):
        return None
    return find_method(arguments[0], for_training=for_training).method


def run_train(arguments: Sequence[str]) -> None:
    method = _method(arguments, for_training=True)
    options, hyperparameters = parse(TrainOptions, "train", arguments, method and method.recipe)
    train(options, **hyperparameters)


def run_eval(arguments: Sequence[str]) -> None:
    if re.search(r"--devices?[= ]\S+,", " ".join(arguments)):  # parsing imports torch: let the ranks do so meanwhile
        fresh_context("ensbench.pipeline.evaluate")
    options, method_options = parse(EvalOptions, "eval", arguments, _method(arguments))
    for log in evaluate(options, **method_options):
        try:
            baseline = baseline_in_folder(log, options.logs_dir)
        except EnsbenchError as problem:
            baseline = None
            say(f"  no DEE: {problem}")
        print(format_curve(log, baseline), flush=True)


def run_score(arguments: Sequence[str]) -> None:
    options, _ = parse(ScoreOptions, "score", arguments)
    log, baseline = score(options)
    if options.json:
        print(json.dumps(get_curve_records(log, baseline), allow_nan=False))
    else:
        print(format_curve(log, baseline))


def run_calibrate(arguments: Sequence[str]) -> None:
    calibrate.run(arguments)


def run_regress(arguments: Sequence[str]) -> None:
    options, _ = parse(RegressOptions, "regress", arguments)
    if options.predict:
        print(f"The predictions are in {jobs.predict(options)}")
        return
    records = jobs.benchmark(options)
    if options.json:  # which has no infinity
        print(json.dumps([each | {"dee": None if each["dee"] == inf else each["dee"]} for each in records]))
    else:
        title = f"{options.table.stem}: mean ± standard error over {counted(options.splits, 'split')}, intervals at 95%"
        print_table(title, regression_table(records))


def run_report(arguments: Sequence[str]) -> None:
    options, _ = parse(ReportOptions, "report", arguments)
    report = Report(**{name: value for name, value in vars(options).items() if name not in ("out", "compare")})
    if options.compare:
        print(report.compare(*options.compare))
        return
    page, *_ = report.write(options.out, processes=min(os.cpu_count() or 1, MOST_REPORT_PROCESSES))
    print(report.summary())
    for comparison in (each for each in report.comparisons if each.problem):
        complain("warning", f"{comparison.title} has no DEE: {comparison.problem}")
    say(f"The report is {page}")


def run_study(arguments: Sequence[str]) -> None:
    options, _ = parse(StudyOptions, "study", arguments)
    study(options)


def run_status(arguments: Sequence[str]) -> None:
    options, _ = parse(StatusOptions, "status", arguments)
    status(options)


def run_demo(arguments: Sequence[str]) -> None:
    options, _ = parse(DemoOptions, "demo", arguments)
    demo(options)


def run_cache(arguments: Sequence[str]) -> None:
    options, _ = parse(CacheOptions, "cache", arguments)
    if not options.cache_dir.is_dir():
        raise EnsbenchError(f"{options.cache_dir}: no such folder. Give --cache_dir")
    if options.prune is not None:
        evict(options.cache_dir, options.prune * 1e9)
    for kind, files in contents(options.cache_dir).items():
        print(f"{kind:28}{counted(len(files), 'file'):>14}{sum(file.size for file in files) / 1e9:10.3f} GB")
