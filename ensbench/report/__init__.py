"""Tables and figures made from logs."""
