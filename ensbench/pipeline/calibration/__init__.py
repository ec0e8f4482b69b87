"""`ensbench calibrate`: from files of logits to saved calibrators and their results."""
