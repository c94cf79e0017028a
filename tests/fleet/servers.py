"""A PostgreSQL cluster, PgBouncer, a Temporal server and worker processes, each of its own and on 127.0.0.1."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from urllib.parse import urlsplit

ROOT = Path(__file__).parents[2]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {condition}"
        time.sleep(0.05)
    return value


def postgres_programs():
    """Debian keeps them off PATH."""
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return found and Path(found).resolve().parent


class Postgres:
    """Only the role `guarded` is asked for its password."""

    def __init__(self, folder, fsync, primary=None):
        self.folder, self.port, self._names = folder, free_port(), count()
        self._fsync = fsync
        self._user = {"user": "postgres"} if os.geteuid() == 0 else {}  # it refuses to run as root
        if self._user:
            shutil.chown(folder, **self._user)
        if primary:
            os.chmod(folder, 0o700)
            self._run("pg_basebackup", "-d", primary.dsn("postgres"), "-R", "-c", "fast", "--no-sync", "--no-manifest")
            return
        self._run("initdb", "-A", "trust", "-U", "postgres", "-E", "UTF8", "--no-locale", "--no-sync")
        Path(folder, "pg_hba.conf").write_text(
            "host all guarded 127.0.0.1/32 scram-sha-256\nhost all all 127.0.0.1/32 trust\n"
            "host replication all 127.0.0.1/32 trust\n"
        )

    def _run(self, program, *arguments):
        command = [postgres_programs() / program, "-D", self.folder, *arguments]
        subprocess.run(command, check=True, cwd=self.folder, stdout=subprocess.DEVNULL, **self._user)

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -c unix_socket_directories= -c fsync={self._fsync}"
        self._run("pg_ctl", "start", "-w", "-l", "server.log", "-o", options)

    def stop(self, mode="immediate"):
        self._run("pg_ctl", "stop", "-w", "-m", mode)

    def promote(self):
        self._run("pg_ctl", "promote", "-w")

    def dsn(self, database):
        return f"postgresql://postgres@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        name = f"test_{next(self._names)}"
        sql(self.dsn("postgres"), f"CREATE DATABASE {name}")
        return self.dsn(name)


def sql(dsn, statement):
    import psycopg

    with psycopg.connect(dsn, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


@contextmanager
def postgres_server(fsync=True, primary=None):
    with tempfile.TemporaryDirectory(prefix="openagents-pg-") as folder:
        server = Postgres(folder, fsync, primary)
        server.start()
        try:
            yield server
        finally:
            if Path(folder, "postmaster.pid").exists():
                server.stop()


def pgbouncer_program():
    return shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")


@contextmanager
def pgbouncer(dsn, mode, size):
    """Yields a dsn that leads to the same database through a pool of `size` connections, which take turns."""
    port, database = free_port(), urlsplit(dsn)
    with tempfile.TemporaryDirectory(prefix="openagents-pgbouncer-") as folder:
        os.chmod(folder, 0o755)
        Path(folder, "pool.ini").write_text(
            f"[databases]\npooled = host=127.0.0.1 port={database.port} dbname={database.path[1:]} user=postgres\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n"
            f"pool_mode = {mode}\ndefault_pool_size = {size}\nserver_round_robin = 1\nserver_login_retry = 1\n"
        )
        user = {"user": "postgres"} if os.geteuid() == 0 else {}
        with subprocess.Popen([pgbouncer_program(), "-q", "pool.ini"], cwd=folder, **user) as pooler:
            try:
                wait_until(lambda: is_listening(port))
                yield f"postgresql://postgres@127.0.0.1:{port}/pooled"
            finally:
                pooler.kill()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def temporal_server(port=None, *options):
    """Yields its address."""
    port = port or free_port()
    address = f"127.0.0.1:{port}"
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    command = ["temporal", "server", "start-dev", "--ip", "127.0.0.1", "--port", str(port), "--headless", *options]
    probe = ["temporal", "operator", "namespace", "describe", "-n", "default", "--address", address]
    # The development server can exit just after its first answer, so it must stay up for a moment to count.
    for _ in range(4):
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
            try:
                wait_until(lambda up=server: up.poll() is not None or subprocess.run(probe, **quiet).returncode == 0)
                time.sleep(2)
                if server.poll() is None:
                    yield address
                    return
            finally:
                server.kill()
    raise AssertionError("Temporal's development server did not stay up; its output is above")


def python(*arguments, **options):
    """A Python process that can import the tests' plugins."""
    return subprocess.Popen([sys.executable, *map(str, arguments)], cwd=ROOT, **options)


class Workers:
    """`openagents worker` processes for one config, killed on leaving."""

    def __init__(self, config, folder):
        self.path = folder / "agent.json"
        self.path.write_text(json.dumps(config))
        self.processes = []

    def start(self):
        self.processes.append(python("-c", "from openagents.cli import main; exit(main())", "worker", self.path))
        return self.processes[-1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.wait()
