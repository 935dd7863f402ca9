# The hooks run the tools of the active environment (`pip install -e ".[lint]"`), as CI does.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: system
        types_or: [python, pyi]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: system
        types_or: [python, pyi]
      - id: clang-format
        name: clang-format
        entry: clang-format -i
        language: system
        files: ^csrc/.*\.(cpp|h)$
