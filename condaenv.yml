# The same install as `make`: the dependencies are listed once, in pyproject.toml.
name: megabayes
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.15
  - pip
  - pip:
      - --editable .[dev]
