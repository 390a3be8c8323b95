# The tools come from `pip install -e ".[dev]"`, so their versions are those of CI.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: system
        types_or: [python, jupyter]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: system
        types_or: [python, jupyter]
      - id: pyright
        name: pyright
        entry: pyright
        language: system
        files: ^gffn/
        pass_filenames: false
