# The tools are those of the `lint` extra, so that a commit and CI use the same versions.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: system
        types_or: [python, markdown]
      - id: clang-format
        name: clang-format
        entry: clang-format -i
        language: system
        files: \.(h|c|cpp|cu|cuh)$
      - id: mypy
        name: mypy
        entry: mypy
        language: system
        types: [python]
        pass_filenames: false
