# Sourced by scripts/test-interop: installs Python 3.10, the oldest version that jobwatch.pyz supports.
if [ ! -x .interop/python3.10/bin/python3 ]; then
  mkdir -p .interop
  if python_path=$(.venv/bin/uv python find --system 3.10 2>/dev/null); then
    "$python_path" -m venv --without-pip .interop/python3.10
  elif command -v micromamba >/dev/null; then
    micromamba create --quiet --yes --prefix "$PWD/.interop/python3.10" --channel conda-forge python=3.10
  else
    .venv/bin/uv venv --quiet --python 3.10 .interop/python3.10
  fi
fi
