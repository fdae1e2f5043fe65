"""The command line: arguments and printing, and no logic."""

import gc
import sys


def main() -> None:
    # Nearly all that a command allocates lives until it ends, so the collector's early passes find nothing.
    gc.set_threshold(100_000)
    if sys.argv[1:2] in (["run"], ["etl"], ["pipeline"], ["check"]):
        _load_arrow_alone()
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    from suture.cli.root import suture

    try:
        suture(prog_name="suture")
    finally:
        # Nor need they be searched for cycles as the interpreter ends.
        gc.freeze()


def _load_arrow_alone() -> None:
    """Arrow imports NumPy and pandas whenever they are installed, which takes longer than a small run."""
    hidden = {"numpy", "pandas"} - sys.modules.keys()
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    import pyarrow.compute

    # It looks for pandas when it first makes an array, and remembers.
    pyarrow.array([])
    for name in hidden:
        del sys.modules[name]
