"""Makes the demo's folder and converts it."""

import shutil
from os import PathLike
from pathlib import Path

from suture.conversion.run import MapResult, run_map
from suture.package import DATA_FOLDER


def run_demo(folder: str | PathLike[str] = "suture-demo") -> MapResult:
    demo = Path(folder)
    if not demo.exists():
        shutil.copytree(DATA_FOLDER / "test", demo)
    return run_map(demo / "rules" / "v2.json", demo / "inputs", demo / "omop")
