"""Pure functions of predictions and labels: temperature, metrics, curves and DEE."""
