repos:
  - repo: local
    hooks:
      - id: lint
        name: scripts/lint
        entry: scripts/lint
        language: system
        pass_filenames: false
        always_run: true
      - id: quick-tests
        name: scripts/test quick
        entry: scripts/test quick
        language: system
        pass_filenames: false
        always_run: true
        stages: [pre-push]
default_install_hook_types: [pre-commit, pre-push]
default_stages: [pre-commit]
