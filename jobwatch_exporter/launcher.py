#!python
"""The Python entry point of `jobwatch`, which launcher.sh starts.

This file is installed as the script `jobwatch-python`, and is `__main__` of jobwatch.pyz. It imports only `os` and
`sys` at the top, because under `python -m` a module on the job's PYTHONPATH could shadow any other.
"""

import os
import sys


def main() -> int:
    """Run the command in `sys.argv` and return its exit status. `jobwatch run` bypasses the CLI package."""
    if sys.argv[1:2] != ["run"]:
        if launcher_path := os.environ.pop("JOBWATCH_LAUNCHER_PATH", ""):
            from jobwatch_exporter.client.wrapper.process_title import set_process_title

            sys.argv[0] = launcher_path
            set_process_title(" ".join(["jobwatch", *sys.argv[1:]]))
        from jobwatch_exporter import cli

        return cli.main()
    try:
        if sys.flags.no_site and os.path.basename(sys.argv[0]) == "jobwatch-python":
            _add_site_packages()
        remove_job_import_paths()
        if sys.warnoptions:  # from the job's PYTHONWARNINGS or PYTHONDEVMODE, if launcher.sh was bypassed
            import warnings

            warnings.simplefilter("ignore")
        from jobwatch_exporter.client.wrapper.main import start_command

        wait_and_report = start_command(sys.argv[2:])
    except Exception as error:
        if "--" in sys.argv[:-1]:
            return _exec_without_reporting(error)
        if "--skip" not in sys.argv:
            raise
        _write_warning(f"the skip is not reported; the wrapper raised {error!a}")
        return 0
    return wait_and_report()


def _add_site_packages() -> None:
    """Add the installed packages to `sys.path`. Under `python -S`, a broken `sitecustomize` cannot stop the job."""
    import site

    # `python -I` ignores the user's site directory, so find an installation by `--user` from this script's path.
    prefix = os.path.dirname(os.path.dirname(os.path.realpath(sys.argv[0])))
    if prefix != os.path.realpath(sys.prefix):
        for python_directory in os.path.basename(os.path.dirname(os.__file__)), "python":  # the latter on macOS
            if os.path.isdir(site_directory := f"{prefix}/lib/{python_directory}/site-packages"):
                site.addsitedir(site_directory)
    try:
        site.main()
    except SystemExit as error:
        raise ImportError(f"a site customization exited with {error.code!r}") from None
    # An installation by `--target` is only on PYTHONPATH.
    python_paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    sys.path += [path for path in python_paths if path and os.path.isdir(f"{path}/jobwatch_exporter")]


def remove_job_import_paths() -> None:
    """Remove PYTHONPATH and the script's directory from `sys.path`, so that the job's modules shadow nothing.

    A directory that contains jobwatch itself is moved to the end instead.
    """
    python_path = "" if sys.flags.ignore_environment else os.environ.get("PYTHONPATH")
    job_paths = set(map(os.path.abspath, python_path.split(os.pathsep))) if python_path else set()
    job_paths |= set(filter(os.path.isdir, sys.path[:1]))  # the script's directory, or the current one
    # PYTHONPATH may also list the interpreter's own directories, which must stay.
    stdlib_directory, site = os.path.dirname(os.__file__), sys.modules.get("site")
    job_paths -= {stdlib_directory, f"{stdlib_directory}/lib-dynload", *(site.getsitepackages() if site else ())}
    interpreter_paths = [path for path in sys.path if path not in job_paths]
    jobwatch_paths = [path for path in sys.path if path in job_paths and os.path.isdir(f"{path}/jobwatch_exporter")]
    sys.path[:] = interpreter_paths + jobwatch_paths


def _exec_without_reporting(error: Exception) -> int:
    """Replace this process with the wrapped command, so that an `error` in jobwatch does not stop the job."""
    import signal

    command = sys.argv[sys.argv.index("--") + 1 :]
    _write_warning(f"running the command unreported; the wrapper raised {error!a}")
    for signal_number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(signal_number, signal.SIG_DFL)
    os.environ.pop("JOBWATCH_LAUNCHER_STATE", None)
    # The shell searches PATH, and prints an error if the command is not found.
    os.execv("/bin/sh", ["sh", "-c", 'exec "$@"', "jobwatch run", *command])


def _write_warning(message: str) -> None:
    """Write `message` to stderr, and ignore a write error."""
    from contextlib import suppress

    with suppress(OSError):
        os.write(2, f"jobwatch run: {message}\n".encode())


if __name__ == "__main__":
    sys.exit(main())
