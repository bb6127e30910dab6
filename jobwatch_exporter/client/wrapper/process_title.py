"""Replace the command line and the name that `ps` and `pgrep` show for this process."""

import os

_ARG_START_INDEX = 45  # of `arg_start` among the fields of /proc/self/stat that follow the process name


def set_process_title(title: str) -> None:
    """Set the command line to `title`, and the process name to its first word. Does nothing without Linux's /proc.

    A job that searches the process list for its own name, to avoid running twice, must not find the wrapper.
    """
    try:
        with open("/proc/self/stat", "rb") as stat_file:
            stat_fields = stat_file.read().rpartition(b")")[2].split()
        start_address, end_address = map(int, stat_fields[_ARG_START_INDEX : _ARG_START_INDEX + 2])
        size = end_address - start_address
        # If the last byte of the argument area is not NUL, the kernel shows only the bytes up to the first NUL.
        _write_at_offset("/proc/self/mem", os.fsencode(f"{title}\0").ljust(size)[:size], start_address)
        with open("/proc/self/comm", "wb", buffering=0) as name_file:
            name_file.write(title.split()[0].encode())
    except (OSError, ValueError):
        return


def _write_at_offset(path: str, data: bytes, offset: int) -> None:
    file_descriptor = os.open(path, os.O_WRONLY)
    try:
        os.pwrite(file_descriptor, data, offset)
    finally:
        os.close(file_descriptor)
