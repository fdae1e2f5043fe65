"""Runs a command and writes the peak of all its processes' memory together to a file: tree_memory.py FILE COMMAND..."""

import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

if __name__ == "__main__":
    record, *command = sys.argv[1:]
    process, peak = psutil.Popen(command), 0
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(own.memory_info().rss for own in (process, *process.children(recursive=True))))
        time.sleep(0.02)
    Path(record).write_text(str(peak))
    sys.exit(process.returncode)
