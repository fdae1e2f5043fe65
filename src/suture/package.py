"""Facts about the installed package."""

from pathlib import Path

VERSION = "0.1.0"
INSTALL_FOLDER = Path(__file__).resolve().parent
DATA_FOLDER = INSTALL_FOLDER / "data"
