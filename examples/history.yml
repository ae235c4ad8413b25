# Tracks the main branch each night, and publishes the dashboard on GitHub Pages. Copy it to
# .github/workflows/, set the three variables, and choose "GitHub Actions" under Settings, Pages.
# The store lives on the branch benchmark-history, which the first run makes.
name: Benchmark history

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: benchmark-history

jobs:
  track:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    permissions:
      contents: write
    env:
      BENCH_FILE: bench.py # or a pytest file or folder
      FIRST: v1.0 # a tag or a hash: where the history starts
      # A path in this repository, or git+https://HOST/OWNER/jaxbench@COMMIT. Never the bare name,
      # which on PyPI is not this project.
      JAXBENCH: ./third_party/jaxbench
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - name: Install jaxbench and the project
        run: python -m pip install "$JAXBENCH" --editable .
      - name: Fetch the store
        run: |
          git worktree add --detach "$RUNNER_TEMP/store"
          cd "$RUNNER_TEMP/store"
          git switch benchmark-history || git switch --orphan benchmark-history
      # A long range takes several nights, each of which goes on from the last.
      - name: Measure
        run: |
          timeout 100m jaxbench track "$BENCH_FILE" "$FIRST..HEAD" \
            --store "$RUNNER_TEMP/store" || [ $? -eq 124 ]
      - name: Save the store
        if: ${{ !cancelled() }}
        run: |
          cd "$RUNNER_TEMP/store"
          git config user.name "github-actions[bot]"
          git config user.email "github-actions[bot]@users.noreply.github.com"
          git add --all
          git diff --cached --quiet && exit 0
          git commit --message "Track $GITHUB_SHA"
          # Files are only ever added, so another job's never conflict.
          git push origin benchmark-history ||
            { git pull --rebase origin benchmark-history && git push origin benchmark-history; }
      - name: Report
        run: |
          mkdir "$RUNNER_TEMP/site"
          jaxbench history "$RUNNER_TEMP/store" --until HEAD --out "$RUNNER_TEMP/site/index.html"
          jaxbench history "$RUNNER_TEMP/store" --until HEAD --format markdown \
            --max-bytes 1000000 >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-pages-artifact@v5
        with:
          path: ${{ runner.temp }}/site

  publish:
    needs: track
    runs-on: ubuntu-latest
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deployment.outputs.page_url }}
    steps:
      - id: deployment
        uses: actions/deploy-pages@v5
