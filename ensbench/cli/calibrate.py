"""The subcommands of `ensbench calibrate`."""

from argparse import ArgumentParser
from collections import Counter
from collections.abc import Callable, Sequence

lazy import pandas as pd

from ensbench.cli.flags import parse
from ensbench.errors import EnsbenchError, choose
from ensbench.estimators.bnnlr.presets import FIELDS, ROWS, find_preset
from ensbench.estimators.bnnlr.settings import Settings, spell
from ensbench.options.calibration import CalibrateTrainOptions, PredictOptions, Remembered, SweepOptions
from ensbench.terminal import print_table
lazy from ensbench.pipeline.calibration.predict import apply, predict
lazy from ensbench.pipeline.calibration.results import Report
lazy from ensbench.pipeline.calibration.run import FINISHED
lazy from ensbench.pipeline.calibration.sweep import Sweep
lazy from ensbench.pipeline.calibration.train import train


def run(arguments: Sequence[str]) -> None:
    if not arguments:
        raise EnsbenchError(f"calibrate needs one of {', '.join(ACTIONS)}")
    if arguments[0] in ("-h", "--help"):
        print("usage: ensbench calibrate ACTION [flags]\n\nactions, each with its own --help:")
        print(*(f"  {name:9}{action.__doc__}" for name, action in ACTIONS.items()), sep="\n")
    else:
        ACTIONS[choose(arguments[0], ACTIONS, "action")](arguments[1:])


def _train(arguments: Sequence[str]) -> None:
    """fit a calibrator to a classifier's logits, and choose its M"""
    options, given = parse(CalibrateTrainOptions, "calibrate train", arguments, Settings)
    if report := train(options, **given):
        _print_report(report)


def _predict(arguments: Sequence[str]) -> None:
    """validate or test a saved calibrator, or apply it to new logits"""
    options, remembered = parse(PredictOptions, "calibrate predict", arguments, Remembered)
    if options.logits is not None:
        print(f"The probabilities are in {apply(options, **remembered)}")
    elif options.json:
        print(predict(options, **remembered).scores.to_json(orient="records", double_precision=15))
    else:
        _print_report(predict(options, **remembered))


def _sweep(arguments: Sequence[str]) -> None:
    """train a grid, and test its best calibrator"""
    flags = Counter(word.partition("=")[0] for word in arguments if word.startswith("--"))
    if twice := [flag for flag, count in flags.items() if count > 1 and flag not in ("--epochs", "--lr")]:
        raise EnsbenchError(f"{twice[0]} is given twice: put all of its values after one")
    options, grid = parse(SweepOptions, "calibrate sweep", arguments, Settings, many=True)
    sweep = Sweep(options, **grid)
    if options.status:
        print_table("Runs", sweep.statuses())
        return
    reports = sweep.carry_out()
    for report in reports:
        _print_report(report)
    if len(troubled := sweep.statuses().query(f"status != '{FINISHED}'")):
        print_table("Runs that are unfinished or went NaN", troubled)
    if len(reports) < len(sweep.runs):
        raise EnsbenchError("a classifier has no saved calibrator to test")


def _presets(arguments: Sequence[str]) -> None:
    """list the paper's configurations"""
    ArgumentParser("ensbench calibrate presets", description=_presets.__doc__).parse_args(arguments)
    table = pd.DataFrame(map(find_preset, ROWS), columns=["preset", *FIELDS, "prior_is_learnable"], dtype=object)
    print_table("The configurations of Maroñas, Paredes and Ramos 2020", table.map(spell))


def _print_report(report: Report) -> None:
    table = report.scores.astype({"M": "string"}).fillna("")
    print_table(report.title, table.map(lambda cell: cell if isinstance(cell, str) else f"{cell:.4f}"))


ACTIONS: dict[str, Callable[[Sequence[str]], None]] = {
    "train": _train,
    "predict": _predict,
    "sweep": _sweep,
    "presets": _presets,
}
