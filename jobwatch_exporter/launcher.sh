#!/bin/sh
# The `jobwatch` executable, and the header of jobwatch.pyz. It starts launcher.py, isolated from the job's Python
# settings. If Python cannot start, it runs the command of `jobwatch run` unreported.
#
# Variables have a prefix, because an assignment to an inherited variable would change the job's environment.
{ set +aeuvx; } 2>/dev/null # bash takes these options from $SHELLOPTS

jobwatch_python= # zipapp_builder.py sets this
jobwatch_script=$0
if [ -z "$jobwatch_python" ]; then
  # launcher.py is installed beside this file, and the installer writes the interpreter's path in its first line.
  [ ! -L "$0" ] || jobwatch_script=$(command -p readlink -f -- "$0" 2>/dev/null || readlink -f -- "$0")
  case $jobwatch_script in
    */*) jobwatch_script=${jobwatch_script%/*}/jobwatch-python ;;
    *) jobwatch_script=./jobwatch-python ;;
  esac
  { read -r jobwatch_python <"$jobwatch_script"; } 2>/dev/null
  jobwatch_python=${jobwatch_python#??}
  # uv writes #!/bin/sh for a relocatable environment, or a path that is long or has a space.
  [ "$jobwatch_python" != /bin/sh ] || jobwatch_python=${jobwatch_script%/*}/python3
  # Some distributions append options.
  [ -x "$jobwatch_python" ] || jobwatch_python=${jobwatch_python% -*}
  [ "${1-}" = run ] || JOBWATCH_LAUNCHER_PATH=$0 exec "$jobwatch_python" "$jobwatch_script" "$@"
fi

# A failed exec cannot be undone, so first test that Python starts. The test also prints the state that
# client/wrapper/inherited_state.py restores: this shell has changed the environment, but /proc has the original.
# A long entry that is unchanged is given by name, since Linux limits one variable to 128 KB.
if JOBWATCH_LAUNCHER_STATE=$("$jobwatch_python" -IS -c '
import sys
assert sys.version_info >= (3, 10)
def read_file(pid, name):
    with open(b"/proc/%s/%s" % (pid, name), "rb") as file:
        return file.read()
def read_status(pid, field):
    return read_file(pid, b"status").split(b"\n%s:" % field)[1].split()[0]
try:
    shell_pid = read_status(b"self", b"PPid")
    current_entries = set(read_file(b"self", b"environ").split(b"\0"))
    entries = [
        entry.partition(b"=")[0] if len(entry) > 32 and entry in current_entries else entry
        for entry in read_file(shell_pid, b"environ").split(b"\0")
    ]
    environment_hex = (b"\0".join(entries) + b"\0").hex()
    print(read_status(shell_pid, b"SigIgn").decode(), environment_hex if len(environment_hex) < 130000 else "")
except (OSError, IndexError):
    pass
' 2>/dev/null); then
  export JOBWATCH_LAUNCHER_STATE
  exec "$jobwatch_python" -IS "$jobwatch_script" "$@"
fi

jobwatch_status=127
jobwatch_outcome="nothing is reported"
while [ $# -gt 0 ] && [ "$1" != -- ]; do
  case $1 in --skip | --systemd-hook*) jobwatch_status=0 ;; esac
  shift
done
[ $# -lt 2 ] || jobwatch_outcome="running the command unreported"
# In a subshell, which SIGPIPE may terminate.
(printf 'jobwatch run: %s; cannot start Python (%s)\n' "$jobwatch_outcome" "${jobwatch_python:-$jobwatch_script}" >&2)
[ $# -ge 2 ] || exit "$jobwatch_status"
shift
exec "$@"
