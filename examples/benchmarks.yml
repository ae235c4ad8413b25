# Compares a pull request with its base. Copy it to .github/workflows/, beside
# benchmarks-comment.yml, and set BENCH_FILE and JAXBENCH.
# The thresholds come from [tool.jaxbench] in pyproject.toml.
name: Benchmarks

on: pull_request

permissions:
  contents: read

concurrency:
  group: benchmarks-${{ github.ref }}
  cancel-in-progress: true

jobs:
  compare:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    env:
      BENCH_FILE: bench.py # or a pytest file or folder
      # A path in this repository, or git+https://HOST/OWNER/jaxbench@COMMIT. Never the bare name,
      # which on PyPI is not this project.
      JAXBENCH: ./third_party/jaxbench
    steps:
      # The pull request merged into its base, so that HEAD^1 differs by this change alone.
      - uses: actions/checkout@v6
        with:
          fetch-depth: 2
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - name: Install jaxbench and the project
        run: python -m pip install "$JAXBENCH" --editable .
      # Status 1 is left to the next step, which lets the repair of a broken case through.
      - name: Measure
        run: |
          jaxbench ab "$BENCH_FILE" --before git:HEAD^1 --gate \
            --save "$RUNNER_TEMP/benchmarks.json" || [ $? -eq 1 ]
      - name: Judge, and write the job summary
        run: |
          jaxbench compare "$RUNNER_TEMP/benchmarks.json" --gate --format markdown \
            --max-bytes 1000000 >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: benchmarks
          path: ${{ runner.temp }}/benchmarks.json
          if-no-files-found: ignore
