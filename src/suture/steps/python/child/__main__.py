"""Starts a model's process."""

import importlib.util
import os
import signal
import sys
import threading
from pathlib import Path

_PACKAGE = "suture_child"


def end_with_parent() -> None:
    """Kills the model and its subprocesses when Suture ends for any reason, which closes standard input."""
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if sys.platform == "win32":
        threading.Thread(target=lambda: (os.read(lifeline, 1), os._exit(1)), daemon=True).start()
    elif os.fork() == 0:
        # Watch from a process, since a thread cannot run while the model's C code holds the GIL.
        os.closerange(1, 3)
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)


def import_this_folder() -> None:
    """Imports it as a package of its own, without Suture, and under a name that hides none of the model's modules."""
    spec = importlib.util.spec_from_file_location(_PACKAGE, Path(__file__).with_name("__init__.py"))
    assert spec and spec.loader
    sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[_PACKAGE])


# The workers that a model spawns need this too, to unpickle its inputs.
import_this_folder()

if __name__ == "__main__":
    # pyarrow starts threads when it is imported, and that must not come before the fork.
    end_with_parent()
    importlib.import_module(f"{_PACKAGE}.running").main(Path(sys.argv[1]))
