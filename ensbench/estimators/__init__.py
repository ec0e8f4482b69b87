"""Objects that a user fits and predicts with from Python."""
