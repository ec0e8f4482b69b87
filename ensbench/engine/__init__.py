"""The training loop, the prediction loop and devices."""
