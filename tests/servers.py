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
from unittest.mock import patch
from urllib.parse import quote
from uuid import uuid4

HOST = "127.0.0.1"
PASSWORD = "planted@p:a/s?s#w%rd &=é'"
"""Every login's. Tests look for its first word in all that Suture writes."""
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
        done = subprocess.run(command, capture_output=True, text=True, timeout=_START_SECONDS, **self._as_user)
        assert done.returncode == 0, done.stdout + done.stderr

    def launch(self, command):
        with self._log.open("ab") as log:
            return subprocess.Popen(command, stdout=log, stderr=log, **self._as_user)

    def start(self):
        self._process = self.launch(self.command())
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

        return psycopg.connect(
            self.url(user=user), autocommit=True, options="-c DateStyle=ISO -c TimeZone=UTC -c extra_float_digits=1"
        )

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


class MariaDB(Server):
    program, package, folders = "mariadbd", "Debian's mariadb-server", ("/usr/sbin",)
    stop_signal = signal.SIGKILL

    def prepare(self):
        self._options = ("--no-defaults", f"--datadir={self.folder}/data", "--innodb-log-file-size=8M")
        self.call("mariadb-install-db", *self._options, "--skip-test-db")
        password = PASSWORD.replace("'", "''")
        login = f"CREATE USER admin IDENTIFIED BY '{password}';\nGRANT ALL ON *.* TO admin;\n"
        (self.folder / "login.sql").write_text(f"SET NAMES utf8mb4;\n{login}CREATE DATABASE ward;\n", "utf-8")

    def command(self):
        place = (f"--bind-address={HOST}", f"--port={self.port}", f"--socket={self.folder}/socket")
        settings = ("--character-set-server=utf8mb4", "--default-time-zone=+12:00", "--sql-mode=")
        return [self.find(), *self._options, *place, *settings, f"--init-file={self.folder}/login.sql"]

    def url(self, password=PASSWORD):
        return f"mysql+pymysql://admin:{quote(password, safe='')}@{HOST}:{self.port}/ward"

    def run(self, *statements):
        import pymysql

        login = {"user": "admin", "password": PASSWORD.encode(), "database": "ward"}
        with pymysql.connect(host=HOST, port=self.port, autocommit=True, **login) as connection:
            for statement in statements:
                connection.cursor().execute(statement)

    def greet(self):
        self.run("SELECT 1")


class Ceph(Server):
    """Ceph's S3 gateway, on a cluster of one monitor and one disk in memory. It has no manager, so no telemetry."""

    program, package = "radosgw", "Debian's radosgw, ceph-mon and ceph-osd"
    stop_signal = signal.SIGKILL
    KEY, SECRET, REGION = "reader", "planted/s:e@c+ret", "us-east-1"

    def __init__(self):
        self._daemons = []

    def prepare(self):
        folder, monitor, cluster, disk = self.folder, f"v2:{HOST}:{free_ports(1)[0]}", uuid4(), uuid4()
        settings = {
            "fsid": cluster,
            "mon host": f"[{monitor}]",
            "ms bind msgr1": "false",
            "ms mon client mode": "crc",
            **{f"auth {party} required": "none" for party in ("cluster", "service", "client")},
            "run dir": folder,
            "crash dir": folder,
            "admin socket": "",
            "log file": "",
            "mon cluster log file": "",
            "mon data": folder / "mon",
            "osd data": folder / "osd",
            "rgw data": folder,
            "mon data avail crit": 0,
            "osd objectstore": "memstore",
            "osd crush chooseleaf type": 0,
            "osd pool default size": 1,
            "osd pool default pg num": 1,
            "osd pool default pgp num": 1,
            "rgw rados pool pg num min": 1,
            "paxos propose interval": 0.02,
            "paxos min wait": 0.01,
            "rgw thread pool size": 8,
            "rgw frontends": f"beast endpoint={HOST}:{self.port}",
        }
        text = "".join(f"{name} = {value}\n" for name, value in settings.items())
        (folder / "ceph.conf").write_text(f"[global]\n{text}[osd]\npublic addr = {HOST}\ncluster addr = {HOST}\n")
        self._as_user["env"]["CEPH_CONF"] = str(folder / "ceph.conf")
        self.call("mkdir", "mon", "osd")
        self.call("monmaptool", "--create", "--fsid", str(cluster), "--addv", "a", f"[{monitor}]", "monmap")
        self.call("ceph-mon", "-i", "a", "--mkfs", "--monmap", "monmap")
        self._daemons.append(self.launch(["ceph-mon", "-i", "a", "-f"]))
        self.call("ceph", "osd", "new", str(disk))
        self.call("ceph-osd", "-i", "0", "--mkfs", "--osd-uuid", str(disk))
        self._daemons.append(self.launch(["ceph-osd", "-i", "0", "-f"]))
        keys = (f"--access-key={self.KEY}", f"--secret={self.SECRET}")
        self.call("radosgw-admin", "user", "create", "--uid=site", "--display-name=site", *keys)

    def command(self):
        return [self.find(), "-f"]

    def greet(self):
        socket.create_connection((HOST, self.port)).close()

    def stop(self):
        super().stop()
        for daemon in self._daemons:
            daemon.kill()
            daemon.wait()

    @property
    def endpoint(self):
        return f"http://{HOST}:{self.port}"

    def new_bucket(self):
        """A client, and the name of an empty bucket."""
        from pyarrow.fs import S3FileSystem

        place = {"endpoint_override": self.endpoint, "region": self.REGION, "request_timeout": 60}
        with patch.dict(os.environ, AWS_REQUEST_CHECKSUM_CALCULATION="when_required"):
            client = S3FileSystem(access_key=self.KEY, secret_key=self.SECRET, allow_bucket_creation=True, **place)
        client.create_dir(name := f"site-{next(self._serial)}")
        return client, name
