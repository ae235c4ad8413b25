# Keeps one comment on each pull request up to date with the results of benchmarks.yml. Set JAXBENCH.
# It runs from the default branch, and takes only data from the pull request, so a fork's code
# never meets the token that can write.
name: Benchmarks comment

on:
  workflow_run:
    workflows: [Benchmarks]
    types: [completed]

permissions:
  actions: read
  contents: read
  pull-requests: write

concurrency:
  group: comment-${{ github.event.workflow_run.head_repository.id }}-${{ github.event.workflow_run.head_branch }}

jobs:
  comment:
    if: github.event.workflow_run.event == 'pull_request' && github.event.workflow_run.conclusion != 'cancelled'
    runs-on: ubuntu-latest
    timeout-minutes: 10
    env:
      JAXBENCH: ./third_party/jaxbench # as in benchmarks.yml
      HEAD_SHA: ${{ github.event.workflow_run.head_sha }}
      HEAD_REPOSITORY: ${{ github.event.workflow_run.head_repository.id }}
      CONCLUSION: ${{ github.event.workflow_run.conclusion }}
      RUN_URL: ${{ github.event.workflow_run.html_url }}
    steps:
      - uses: actions/checkout@v6 # the default branch
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - name: Install jaxbench
        run: python -m pip install "$JAXBENCH"
      - uses: actions/download-artifact@v7
        continue-on-error: true # a run that failed early has none
        with:
          name: benchmarks
          path: ${{ runner.temp }}/results
          run-id: ${{ github.event.workflow_run.id }}
          github-token: ${{ github.token }}
      # Drawn here, so that every name and message in the results stays plain text.
      - name: Write the comment
        run: |
          {
            echo "<!-- jaxbench -->"
            echo "[Benchmarks]($RUN_URL) of $HEAD_SHA: **$CONCLUSION**"
            echo
            jaxbench compare "$RUNNER_TEMP/results/benchmarks.json" --no-gate --format markdown \
              --max-bytes 60000 || echo "The run left no results."
          } > "$RUNNER_TEMP/comment.md"
      # The event names no pull request of a fork. One that has moved on since is left alone.
      - name: Post it, or replace the last one
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          api="repos/$GITHUB_REPOSITORY"
          numbers=$(gh api --paginate "$api/pulls?state=open&per_page=100" --jq '.[]
            | select(.head.sha == env.HEAD_SHA and (.head.repo.id | tostring) == env.HEAD_REPOSITORY)
            | .number')
          for number in $numbers; do
            ids=$(gh api --paginate "$api/issues/$number/comments" --jq '.[]
              | select(.user.login == "github-actions[bot]" and (.body | startswith("<!-- jaxbench -->")))
              | .id')
            if [ -n "$ids" ]; then
              gh api --silent --method PATCH "$api/issues/comments/${ids%%[!0-9]*}" --field "body=@$RUNNER_TEMP/comment.md"
            else
              gh api --silent --method POST "$api/issues/$number/comments" --field "body=@$RUNNER_TEMP/comment.md"
            fi
          done
