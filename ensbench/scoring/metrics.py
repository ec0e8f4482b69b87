"""The metrics' names, and what defines their bins, their ties and the temperature's range."""

from math import log

# +1 where higher is better.
DIRECTIONS = {"acc": 1, "ll": 1, "brier": -1, "ece": -1, "aurc": -1}
METRICS = tuple(DIRECTIONS)
BINS = 15
# Of the calibrated metrics' definition. Version 1 had an unregularized temperature, and measured `ece` on halves.
SCORING_VERSION = 2
LEVEL = 0.95  # of every interval
LOWEST, HIGHEST = 1e-3, 1e3  # of T, and so of β = 1/T

# Examples are ranked by doubt = log((1 − confidence) / confidence), which keeps its digits near confidence 1.
CERTAIN = -53 * log(2)  # from here on a float64 confidence is exactly 1
ROUNDING = 2e-6  # doubts this close are equal: 0.6 stays on its bin's edge, and tied, after log and exp
