# Installation functions. scripts/demo, scripts/test and scripts/test-interop source this file from the repository root.

# The tests start jobwatch hundreds of times. Without cached bytecode, each process would recompile it.
unset PYTHONDONTWRITEBYTECODE

# Usage: ensure_programs PROGRAM=PACKAGE...
# Installs the Debian PACKAGE of each missing PROGRAM.
# PROGRAM is a name on PATH or a path pattern, with | between alternatives.
ensure_programs() {
  local pair candidate missing_packages=()
  for pair in "$@"; do
    for candidate in $(tr '|' ' ' <<<"${pair%=*}"); do
      if [ -e "$candidate" ] || PATH=$PATH:/usr/sbin command -v "$candidate" >/dev/null; then
        continue 2
      fi
    done
    missing_packages+=("${pair##*=}")
  done
  [ ${#missing_packages[@]} -gt 0 ] || return 0
  if ! command -v apt-get >/dev/null; then
    echo "apt-get is not available. Install these Debian packages, or your system's equivalents: ${missing_packages[*]}" >&2
    return 1
  fi
  echo "Installing with apt-get: ${missing_packages[*]}"
  local sudo_prefix=()
  [ "$(id -u)" = 0 ] || sudo_prefix=(sudo)
  "${sudo_prefix[@]}" apt-get update -qq
  "${sudo_prefix[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing_packages[@]}"
}

# Usage: ensure_virtualenv DIRECTORY PIP_ARGUMENT...
# Creates the virtual environment, and reruns pip if pyproject.toml, the arguments or the checkout path changed, or
# the launcher, which even an editable install copies.
ensure_virtualenv() {
  local venv_directory=$1 python=${PYTHON:-python3}
  shift
  local expected_stamp="$PWD $* $(cat pyproject.toml jobwatch_exporter/launcher.{sh,py} | cksum)"
  [ "$(cat "$venv_directory/installed" 2>/dev/null)" != "$expected_stamp" ] || return 0
  command -v "$python" >/dev/null || ensure_programs "$python=python3"
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 15))'; then
    echo "$python is older than Python 3.15. Set PYTHON to the path of Python 3.15 or later." >&2
    return 1
  fi
  "$python" -c 'import ensurepip' 2>/dev/null || ensure_programs ensurepip=python3-venv
  echo "Installing Python packages into $venv_directory"
  [ -x "$venv_directory/bin/pip" ] || "$python" -m venv "$venv_directory"
  "$venv_directory/bin/python" -m pip install --quiet --upgrade 'pip>=25.1' # for dependency groups
  "$venv_directory/bin/python" -m pip install --quiet "$@"
  echo "$expected_stamp" >"$venv_directory/installed"
}

MONITORING_PROGRAMS=(
  redis-server=redis-server
  prometheus=prometheus
  'prometheus-alertmanager|alertmanager=prometheus-alertmanager'
)

# Usage: ensure_jars DIRECTORY NAME
# Copies the dependencies of DIRECTORY/pom.xml into .interop/NAME, if pom.xml changed.
ensure_jars() {
  local pom_path=$1/pom.xml install_directory=$PWD/.interop/$2
  [ "$(cat "$install_directory/installed" 2>/dev/null)" != "$(cksum <"$pom_path")" ] || return 0
  ensure_programs javac=default-jdk-headless mvn=maven
  echo "Fetching jars into $install_directory"
  rm -rf "$install_directory"
  mvn --batch-mode --quiet --file "$pom_path" dependency:copy-dependencies -DoutputDirectory="$install_directory"
  cksum <"$pom_path" >"$install_directory/installed"
}
