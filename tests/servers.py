"""Real servers for tests and benchmarks: each in a new folder, on a free loopback port, and never as root."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from urllib.parse import quote

HOST = "127.0.0.1"
PASSWORD = "planted@p:a/s?s#w%rd &=é'"
"""Every login's. Tests look for its first word in all that Suture writes."""
TOOLS = Path(__file__).parents[1] / ".tools" / "bin"
_START_SECONDS = 90


def free_ports(how_many):
    sockets = [socket.create_server((HOST, 0)) for _ in range(how_many)]
    ports = [listener.getsockname()[1] for listener in sockets]
    for listener in sockets:
        listener.close()
    return ports


class Server:
    program: str
    package: str
    folders = ()
    """Where the program may be, besides the PATH."""
    stop_signal = signal.SIGTERM

    @classmethod
    def find(cls):
        path = os.pathsep.join([*map(str, cls.folders), os.environ.get("PATH", "")])
        found = shutil.which(cls.program, path=path)
        return found and Path(found).resolve()

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix=f"suture-{self.program}-"))
        self._log, self._process, self._serial = self.folder / "log", None, count(1)
        self._as_user = {"cwd": self.folder, "env": {"PATH": os.defpath, "HOME": str(self.folder)}}
        if os.geteuid() == 0:
            shutil.chown(self.folder, "nobody")
            self._as_user |= {"user": "nobody", "group": 65534, "extra_groups": []}
        (self.port,) = free_ports(1)
        try:
            self.prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    def call(self, *command):
        done = subprocess.run(command, capture_output=True, text=True, **self._as_user)
        assert done.returncode == 0, done.stdout + done.stderr

    def start(self):
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(self.command(), stdout=log, stderr=log, **self._as_user)
        deadline = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(Exception):
                return self.greet()
            time.sleep(0.05)
        raise RuntimeError(f"{self.program} did not start:\n{self._log.read_text()[-2000:]}")

    def stop(self):
        if self._process and self._process.poll() is None:
            self._process.send_signal(self.stop_signal)
            self._process.wait()


class Postgres(Server):
    program, package = "postgres", "Debian's postgresql"
    folders = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    # It ends at once with no checkpoint, so the next start is a recovery from a crash.
    stop_signal = signal.SIGQUIT
    AWKWARD = ("fsync=off", "TimeZone=Pacific/Auckland", "DateStyle=SQL,DMY", "extra_float_digits=0")
    """A site's settings must not change any result. Nor must the collation, which is English here."""

    def __init__(self, settings=AWKWARD):
        self._settings = settings

    def prepare(self):
        (self.folder / "password").write_text(PASSWORD, "utf-8")
        login = ("--username=admin", "--pwfile=password", "--auth=scram-sha-256")
        language = ("--encoding=UTF8", "--locale=C", "--locale-provider=icu", "--icu-locale=en-US")
        self.call(self.find().with_name("initdb"), "--pgdata=data", "--no-sync", *login, *language)

    def command(self):
        settings = (f"listen_addresses={HOST}", f"port={self.port}", "unix_socket_directories=", *self._settings)
        return [self.find(), "-D", "data", *(f"--{setting}" for setting in settings)]

    def greet(self):
        Database(self, "postgres").run("SELECT 1")

    def new_database(self):
        name = f"site_{next(self._serial)}"
        Database(self, "postgres").run(f"CREATE DATABASE {name}")
        return Database(self, name)


class Database:
    """A PostgreSQL database, as its administrator sees it."""

    def __init__(self, server, name):
        self.server, self.name = server, name

    def url(self, schema=None, user="admin", password=PASSWORD):
        login = user + (f":{quote(password, safe='')}" if password else "")
        return f"postgresql://{login}@{HOST}:{self.server.port}/{self.name}" + (f"?schema={schema}" if schema else "")

    def connect(self, user="admin"):
        import psycopg

        return psycopg.connect(self.url(user=user), autocommit=True, options="-c DateStyle=ISO -c TimeZone=UTC")

    def run(self, statements, user="admin"):
        """The rows, where there are any."""
        with self.connect(user) as connection:
            cursor = connection.execute(statements)
            return cursor.fetchall() if cursor.description else None

    def schemas(self):
        found = self.run("SELECT nspname FROM pg_namespace WHERE nspname !~ '^(pg_|information_schema|public)'")
        return {name for (name,) in found}

    def drop(self):
        Database(self.server, "postgres").run(f"DROP DATABASE {self.name} WITH (FORCE)")
