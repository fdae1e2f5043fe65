"""Runs a command and writes its wall time and peak memory to a file: stopwatch.py FILE COMMAND...

This is a process of its own because a child's peak memory starts at its parent's, so the parent must be small.
"""

import os
import sys
import time

if __name__ == "__main__":
    record, *command = sys.argv[1:]
    start = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawnp(command[0], command, os.environ), 0)
    seconds = time.perf_counter() - start
    with open(record, "w") as file:
        print(seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), file=file)
    sys.exit(os.waitstatus_to_exitcode(status))
