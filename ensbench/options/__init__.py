"""What each command can be told. Every field is a flag, and its docstring is the help."""
