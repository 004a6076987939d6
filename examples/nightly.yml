# A GitHub Actions workflow: copy it to .github/workflows/. docs/nightly.md explains it.
name: Benchmark

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
  pull_request:

permissions:
  contents: read

env:
  SUITE: benchmarks/suite.toml
  # On the runner's disk and outside the checkout, so that it outlasts the job.
  # Each branch has its own, so that a failure on one does not fail the others' nights.
  RESULTS: /var/lib/trainmark/nightly/${{ github.ref_name }}

defaults:
  run:
    shell: bash

jobs:
  nightly:
    if: github.event_name != 'pull_request'
    runs-on: [self-hosted, linux]
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5

      - name: Measure
        run: |
          trainmark bench "$SUITE" --out "$RESULTS/$GITHUB_RUN_ID-$GITHUB_RUN_ATTEMPT" \
            --tag "commit=$GITHUB_SHA" --tag "branch=$GITHUB_REF_NAME"

      - name: Judge the history
        if: ${{ !cancelled() }}
        run: |
          trainmark history "$RESULTS" --out reports/history.html
          trainmark history "$RESULTS" --out reports/history.xml
          trainmark history "$RESULTS" --format markdown --fail-on-regression >> "$GITHUB_STEP_SUMMARY"

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: history
          path: reports/

  pull-request:
    # A fork's code must not run on your own machine.
    if: github.event_name == 'pull_request' && github.event.pull_request.head.repo.full_name == github.repository
    runs-on: [self-hosted, linux]
    timeout-minutes: 120
    permissions:
      contents: read
      pull-requests: write
    steps:
      - uses: actions/checkout@v5
        with:
          ref: ${{ github.event.pull_request.base.sha }}
          path: base
          persist-credentials: false

      - uses: actions/checkout@v5
        with:
          path: new
          persist-credentials: false

      - name: Measure both
        run: |
          for side in base new; do
            trainmark bench "$side/$SUITE" --out "$RUNNER_TEMP/$side" --tag "commit=$(git -C "$side" rev-parse HEAD)"
          done

      - name: Compare
        if: ${{ !cancelled() }}
        working-directory: ${{ runner.temp }}
        # Your own model has another path in each checkout. Its fingerprint must still match.
        run: |
          trainmark compare base new --allow model --format junit > compare.xml || true
          trainmark compare base new --allow model --format markdown > comment.md

      - name: Comment
        if: ${{ !cancelled() }}
        working-directory: ${{ runner.temp }}
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
        run: |
          [ -s comment.md ] || echo "The benchmark gave nothing to compare. See the job's log." > comment.md
          gh pr comment "$NUMBER" --repo "$GITHUB_REPOSITORY" --body-file comment.md --edit-last --create-if-none

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: comparison
          path: ${{ runner.temp }}/compare.xml
