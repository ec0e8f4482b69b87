"""`ensbench regress`: from a table to scores, logs and predictions."""
