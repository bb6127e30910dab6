name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    container:
      # The test scripts install Debian 12's packages. Steps run as root, which some interop tests need.
      image: python:3.15-bookworm
      # The cron and systemd tests create namespaces and mounts. --init reaps orphaned processes.
      options: --privileged --init
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-go@v7
        with:
          go-version-file: tests/interop/dialects/go/go.mod
          cache: false
      - uses: actions/setup-java@v6
        with:
          distribution: temurin
          java-version: "25"
      - name: Install Maven
        env:
          VERSION: 3.10.3
          BASE_URL: https://repo.maven.apache.org/maven2/org/apache/maven/apache-maven
        shell: bash
        run: |
          curl --fail --silent --show-error "$BASE_URL/$VERSION/apache-maven-$VERSION-bin.tar.gz" | tar -xzC /opt
          echo "/opt/apache-maven-$VERSION/bin" >>"$GITHUB_PATH"
      - uses: mamba-org/setup-micromamba@v3
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
          generate-run-shell: false
      - run: .ci/run
