"""What a suite works with: a cache, commands timed in turn, and checks of their results."""

import hashlib
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

Arguments = Sequence[str | Path]

SUTURE = (sys.executable, "-m", "suture")
_STOPWATCH = (sys.executable, "-I", "-S", Path(__file__).with_name("stopwatch.py"))


class BenchmarkError(Exception):
    """A command failed or gave a wrong result, so its time means nothing."""


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise BenchmarkError(f"{what}: found {found!s:.500}, wanted {wanted!s:.500}")


@dataclass(frozen=True)
class Contender:
    name: str
    command: Callable[[Path], Arguments]
    """Given a new, empty folder for its output, the command to time. It may prepare that folder, off the clock."""
    verify: Callable[[Path], None]
    """Raises if that folder does not hold the right result. It is called after the first run."""
    repeats: int | None = None
    """Fewer timed runs than the others have, for a slow peer."""
    warm_up: bool = True


@dataclass(frozen=True)
class Timing:
    name: str
    runs: Sequence[float]
    peak_bytes: int
    """Of the command's largest process, in its hungriest run. A server that it talks to is not counted."""

    @property
    def seconds(self) -> float:
        return median(self.runs)


@dataclass(frozen=True)
class Bench:
    folder: Path
    """Kept between runs, and shared by all suites."""
    quick: bool = False
    """Asks for a tiny size and no peer from the network: this checks the suite, and its times mean nothing."""
    repeats: int = 5
    parts: Sequence[str] = ()

    def wants(self, part: str) -> bool:
        return not self.parts or part in self.parts

    def cached(self, name: str, make: Callable[[Path], object]) -> Path:
        """The folder of this name, which `make` fills unless an earlier call finished doing so."""
        folder, done = self.folder / name, self.folder / f"{name}.done"
        if not (done.exists() and folder.exists()):
            _say(f"making {name}")
            done.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            make(folder)
            done.touch()
        return folder

    def environment(self, *requirements: str) -> Path:
        """The bin folder of a virtual environment that has only these packages."""

        def install(folder: Path) -> None:
            uv = (sys.executable, "-m", "uv", "--quiet")
            call([*uv, "venv", "--python", sys.executable, folder])
            call([*uv, "pip", "install", "--python", folder / "bin" / "python", *requirements])

        return self.cached(f"env-{hashlib.sha256(repr(requirements).encode()).hexdigest()[:12]}", install) / "bin"

    def race(self, *contenders: Contender) -> list[Timing]:
        """Warms each up, then times them in turn, so that a drift in the machine's speed falls on all alike."""
        for contender in contenders:
            if contender.warm_up and not self.quick:
                self._time(contender, verify=True)
        samples: list[list[tuple[float, int]]] = [[] for _ in contenders]
        for lap in range(1 if self.quick else self.repeats):
            for contender, taken in zip(contenders, samples, strict=True):
                if lap < (contender.repeats or self.repeats):
                    taken.append(self._time(contender, verify=lap == 0 and (self.quick or not contender.warm_up)))
        return [
            Timing(contender.name, [seconds for seconds, _ in taken], max(peak for _, peak in taken))
            for contender, taken in zip(contenders, samples, strict=True)
        ]

    def _time(self, contender: Contender, *, verify: bool) -> tuple[float, int]:
        self.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="run-", dir=self.folder) as scratch:
            output, record = Path(scratch, "output"), Path(scratch, "time")
            output.mkdir()
            call([*_STOPWATCH, record, *contender.command(output)])
            seconds, peak = record.read_text().split()
            _say(f"{contender.name}: {float(seconds):.2f} s")
            if verify:
                contender.verify(output)
        return float(seconds), int(peak)


def call(command: Arguments) -> str:
    """Runs a command that must succeed, and returns what it printed."""
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        words = " ".join(map(str, command))
        raise BenchmarkError(f"{words} ended with status {done.returncode}:\n{(done.stdout + done.stderr)[-2000:]}")
    return done.stdout


def _say(progress: str) -> None:
    print(f"  {progress}", file=sys.stderr, flush=True)
