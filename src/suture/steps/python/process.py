"""Finds or builds a model's Python, runs the model in a child process, and reads its results or its error."""

import json
import linecache
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from importlib import metadata
from pathlib import Path
from threading import Thread
from time import monotonic
from typing import IO, Any, NamedTuple

import pyarrow as pa
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from suture.core import limits
from suture.core.errors import PipelineError, Problem, ScriptError, listed
from suture.core.plan import Called, Calling
from suture.core.schema import Column, arrow_type
from suture.steps.python.declaration import ModelDeclaration, Needs

_READY_FILE = "ready"


def with_packages(needs: Needs, implied: Iterable[str]) -> Needs:
    """Adds the `implied` packages to a model's needs, unless it already lists them."""
    named = {canonicalize_name(Requirement(package).name) for package in needs.packages}
    return needs._replace(packages=tuple(sorted({*needs.packages, *(set(implied) - named)})))


def _is_installed(requirement: Requirement, extra: str = "", seen: frozenset[str] = frozenset()) -> bool:
    if str(requirement) in seen or (requirement.marker and not requirement.marker.evaluate({"extra": extra})):
        return True
    try:
        installed = metadata.distribution(requirement.name)
    except metadata.PackageNotFoundError:
        return False
    if requirement.url or not requirement.specifier.contains(installed.version, prereleases=True):
        return False
    further = [Requirement(extra_need) for extra_need in installed.requires or ()] if requirement.extras else []
    seen |= {str(requirement)}
    return all(_is_installed(extra_need, name, seen) for name in requirement.extras for extra_need in further)


def _is_this_python(needs: Needs) -> bool:
    return SpecifierSet(needs.python or "").contains(platform.python_version(), prereleases=True)


class Environment:
    def __init__(self, pipeline_folder: Path, needs: Needs) -> None:
        self._needs = needs
        key = sha256(repr((*needs, sys.version_info[:2], sys.platform, platform.machine())).encode()).hexdigest()[:12]
        self.folder = pipeline_folder / ".suture" / "environments" / key
        self._built_python = self.folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

    @property
    def is_built(self) -> bool:
        return (self.folder / _READY_FILE).exists() and self._built_python.exists()

    def lacking(self) -> list[str]:
        """The model's requirements that Suture's own Python does not meet."""
        packages = [package for package in self._needs.packages if not _is_installed(Requirement(package))]
        return packages + [f"Python {self._needs.python}"] * (not _is_this_python(self._needs))

    def unmet(self) -> list[str]:
        """The requirements that stop the model from running on this machine. None do once its environment is built."""
        return [] if self.is_built else self.lacking()

    def python(self, file: str) -> Path:
        if lacking := self.unmet():
            advice = "Build its environment with `suture pipeline prepare`; offline, add --wheels DIR."
            what = f"the model needs {listed(lacking)}, and a run never downloads"
            raise PipelineError(Problem(what, file, advice=advice))
        return self._built_python if self.is_built else Path(sys.executable)

    def build(self, file: str, wheels: Sequence[Path] = ()) -> None:
        """Builds the environment, offline if `wheels` are given. It is marked ready only once it is complete."""
        uv, is_this_python = _uv(), _is_this_python(self._needs)
        python = sys.executable if is_this_python else str(self._needs.python)
        places = [word for folder in wheels for word in ("--find-links", str(folder.absolute()))]
        places += ["--no-index", "--offline"] if wheels else []
        shutil.rmtree(self.folder, ignore_errors=True)
        try:
            _call([uv, "venv", "--no-project", "--no-python-downloads", "--python", python, self.folder], file)
            if is_this_python:
                self._copy_pyarrow()
            packages = with_packages(self._needs, ["pyarrow"]).packages
            _call([uv, "pip", "install", "--python", self._built_python, *places, "--", *packages], file)
            (self.folder / _READY_FILE).touch()
        except BaseException:
            shutil.rmtree(self.folder, ignore_errors=True)
            raise

    def _copy_pyarrow(self) -> None:
        """Copies Suture's pyarrow in, so that `wheels` need not hold it. uv replaces it if the model needs another."""
        site = next(self.folder.glob("[Ll]ib/**/site-packages"))
        ours = metadata.distribution("pyarrow")
        for name in {file.parts[0] for file in ours.files or () if file.parts[0].startswith("pyarrow")}:
            shutil.copytree(str(ours.locate_file(name)), site / name, ignore=shutil.ignore_patterns("include", "tests"))


def _uv() -> str:
    try:
        from uv import find_uv_bin

        return find_uv_bin()
    except (ImportError, FileNotFoundError):
        if path := shutil.which("uv"):
            return path
    advice = 'Install it with: pip install "suture[prepare]"'
    raise PipelineError(Problem("building a model's environment needs uv", advice=advice))


def _call(command: Sequence[str | Path], file: str) -> None:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        advice = "Check its `dependencies`. A folder of wheels must also hold all that they depend on."
        problem = Problem("the model's environment could not be built", file, advice=advice)
        raise PipelineError(problem, epilogue=f"uv said:\n{done.stderr.strip()}")


_CHILD = Path(__file__).with_name("child")
_TICK_SECONDS = 0.02
_GRACE_SECONDS = 5
_SHOWN_FRAMES = 8
# The variables that any program needs. No others are passed on, as they may hold connection URLs or passwords.
_HARMLESS = re.compile(
    "PATH|HOME|USER|LOGNAME|LANG|LANGUAGE|LC_.+|TERM|(DY)?LD_LIBRARY_PATH|.+_(NUM|MAX)_THREADS|CUDA_VISIBLE_DEVICES|"
    "SYSTEMROOT|SYSTEMDRIVE|WINDIR|COMSPEC|PATHEXT|USERPROFILE|USERNAME|(LOCAL)?APPDATA|PROCESSOR_.+"
)
_PYTHON_VARIABLES = ("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE")
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_STACK_LINE = re.compile(r'File "(.+)", line ([0-9]+) in')


class Returned(NamedTuple):
    """A table that a model returned, as a Parquet file with `line` and column n's values as `vn`."""

    file: Path
    columns: list[Column]
    blank: Collection[str]
    """The columns that are null in every row, and whose types are therefore only a guess."""
    rows: int


class Answer(NamedTuple):
    tables: Mapping[str, Returned]
    notes: list[str]
    given: int = 0
    """The number of rows that the model was given."""


class ModelProcess:
    def __init__(self, model: ModelDeclaration, pipeline_folder: Path, python: Path, calling: Calling) -> None:
        self._model, self._root, self._python = model, pipeline_folder, python
        self._calling, self._work = calling, calling.folder
        self._file = (self._root / model.file).resolve()
        self._printed = 0

    def run(self, request: Mapping[str, Any], passed: Mapping[str, str]) -> Answer:
        """Runs the model. `passed` are extra environment variables for it."""
        model, timeout = self._model, request["timeout"]
        whole = {**request, "file": str(self._file), "text": model.text, "function": model.function}
        (self._work / "request.json").write_text(json.dumps(whole), "utf-8")
        status, is_late = self._wait(passed, monotonic() + timeout + _GRACE_SECONDS if timeout else None)
        try:
            answer = json.loads((self._work / "answer.json").read_text("utf-8"))
        except (OSError, ValueError):
            raise self._crash_error(status, timeout, is_late) from None
        if "failure" in answer:
            raise self._error(**answer["failure"])
        tables = {}
        for name, table in answer["tables"].items():
            columns = [Column(*column) for column in table["columns"]]
            tables[name] = Returned(Path(table["file"]), columns, table["blank"], table["rows"])
        unused = answer["unused"]
        notes = [f"Results of the model that are not listed under `outputs`: {unused:,}."] if unused else []
        notes += ["What the model printed is shown on a terminal only, since it may hold cells."] * bool(self._printed)
        return Answer(tables, notes)

    def _variables(self, passed: Mapping[str, str]) -> dict[str, str]:
        names = _PYTHON_VARIABLES if self._python == Path(sys.executable) else ()
        (scratch := self._work / "tmp").mkdir()
        return {
            # Fix the order of sets and the time zone, so that a model gives the same result in every run and site.
            "PYTHONHASHSEED": "0",
            "TZ": "UTC",
            "PYTHONUTF8": "1",
            **dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(scratch)),
            **{name: value for name, value in os.environ.items() if name in names or _HARMLESS.fullmatch(name)},
            **passed,
        }

    def _wait(self, passed: Mapping[str, str], deadline: float | None) -> tuple[int, bool]:
        process = subprocess.Popen(
            [self._python, "-u", _CHILD / "__main__.py", self._work],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=self._file.parent,
            env=self._variables(passed),
            start_new_session=True,
        )
        relay, is_late = Thread(target=self._relay, args=(process.stdout,), daemon=True), False
        try:
            relay.start()
            while process.poll() is None and not is_late:
                self._calling.check()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_TICK_SECONDS)
                is_late = deadline is not None and monotonic() > deadline
        finally:
            assert process.stdin
            # Closing stdin tells the child to kill any processes that the model started.
            process.stdin.close()
            process.kill()
            process.wait()
            relay.join(1)
        return process.returncode, is_late

    def _relay(self, output: IO[bytes]) -> None:
        with output:
            while line := output.readline(1 << 16):
                if show := self._calling.show:
                    show(_CONTROL.sub("", line.decode(errors="replace")))
                else:
                    self._printed += 1

    def _crash_error(self, status: int, timeout: float | None, is_late: bool) -> ScriptError:
        file = self._work / "stack.txt"
        stack = file.read_text("utf-8", "replace") if file.exists() else ""
        places = [(name, int(line)) for name, line in reversed(_STACK_LINE.findall(stack))]
        if is_late or stack.startswith("Timeout"):
            return self._error(f"the model ran past its time-out of {timeout:g} s", "Raise `timeout`.", None, places)
        how = f"was ended by {signal.Signals(-status).name}" if -status in set(signal.Signals) else ""
        advice = "If memory ran out, take the table in batches." if how.endswith("KILL") else None
        return self._error(f"the model's process {how or f'ended early, with status {status}'}", advice, None, places)

    def _error(
        self, what: str, advice: str | None, private: str | None, places: Iterable[tuple[str, int]]
    ) -> ScriptError:
        """The error to raise. `places` is the stack, outermost first, of which only the user's frames are shown."""
        user_frames = [
            (Path(name).relative_to(self._root).as_posix(), line)
            for name, line in places
            if Path(name).is_relative_to(self._root)
            and "site-packages" not in Path(name).parts
            and Path(name).parent != _CHILD
        ][-_SHOWN_FRAMES:]
        file, line = user_frames[-1] if user_frames else (self._model.file, self._model.line)
        excerpts = "\n".join(map(self._excerpt, user_frames))
        error = ScriptError(Problem(what, file, line, advice=advice), epilogue=excerpts)
        error.private = private
        return error

    def _excerpt(self, place: tuple[str, int]) -> str:

        file, line = place
        linecache.checkcache(str(self._root / file))
        return f"  {file}:{line} | {linecache.getline(str(self._root / file), line).strip()[:160]}"


class ModelJob(NamedTuple):
    """One call of a model, with everything needed to make it on another machine."""

    model: ModelDeclaration
    pipeline_folder: Path
    needs: Needs
    request: Mapping[str, Any]
    """The request for the model's process. It refers to each table by its file name."""
    variables: Mapping[str, str]
    """The environment variables that the step passes on to the model."""
    tables: Mapping[str, tuple[str, Sequence[Column]]]
    """For each input file, the name of the query that fills it, and its columns."""
    literal: Mapping[str, pa.Table]
    """For each input that is written out in pipeline.yaml, its file and its rows."""
    made: Mapping[str, str]
    """The work table of each output."""

    def call(self, calling: Calling) -> Called:
        """Writes the inputs to files and runs the model. The result holds the model's `Answer`."""

        def batches(read: str) -> Iterator[pa.RecordBatch]:
            for batch in calling.rows[read]():
                calling.check()
                yield batch

        folder, python = calling.folder, Environment(self.pipeline_folder, self.needs).python(self.model.file)
        rows = sum(write_table(folder / file, batches(read), columns) for file, (read, columns) in self.tables.items())
        for file, table in self.literal.items():
            write_table(folder / file, table.to_batches(), ())
        answer = ModelProcess(self.model, self.pipeline_folder, python, calling).run(self.request, self.variables)
        for file in self.tables:
            (folder / file).unlink()
        return Called(answer._replace(given=rows), {self.made[name]: out.file for name, out in answer.tables.items()})


def write_table(file: Path, batches: Iterable[pa.RecordBatch], columns: Sequence[Column]) -> int:
    """Writes batches to an Arrow file, and returns the number of rows. `columns` is used only if there is no batch."""

    batches, rows = iter(batches), 0
    first = next(batches, None)
    if first is None:
        first = pa.RecordBatch.from_pylist([], pa.schema((column.name, arrow_type(column)) for column in columns))
    with pa.OSFile(str(file), "wb") as sink, pa.ipc.new_file(sink, first.schema) as writer:
        while first is not None:
            most_rows = max(1, len(first) * limits.BATCH_BYTES // max(first.nbytes, 1))
            for start in range(0, max(len(first), 1), most_rows):
                writer.write_batch(first.slice(start, most_rows))
            rows, first = rows + len(first), next(batches, None)
    return rows
