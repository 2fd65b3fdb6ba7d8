"""A scratch PostgreSQL on loopback, with TLS."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from support import free_port


class Postgres:
    def __enter__(self):
        self.folder, self.port = Path(tempfile.mkdtemp()), free_port()
        self.programs = max(Path("/usr/lib/postgresql").glob("*/bin"))
        self.url = f"postgres://postgres@localhost:{self.port}/postgres"
        # PostgreSQL refuses to run as root.
        self.as_owner = ["runuser", "-u", "postgres", "--"] if os.geteuid() == 0 else []
        if self.as_owner:
            shutil.chown(self.folder, "postgres")
        self.run(self.programs / "initdb", "-A", "trust", "-U", "postgres", "-D", "data", "--no-sync")
        self.certificate = self.make_certificate("server")
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def run(self, *command):
        subprocess.run([*self.as_owner, *command], cwd=self.folder, check=True, capture_output=True)

    def make_certificate(self, name):
        names = ["-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost"]
        files = ["-keyout", f"data/{name}.key", "-out", f"data/{name}.crt"]
        self.run(
            "openssl",
            "req",
            "-x509",
            "-newkey",
            "rsa:2048",
            "-nodes",
            *names,
            "-addext",
            "basicConstraints=CA:false",
            *files,
        )
        return self.folder / f"data/{name}.crt"

    def start(self):
        self.run(
            self.programs / "pg_ctl",
            "-D",
            "data",
            "-l",
            "log",
            "-o",
            f"-p {self.port} -k {self.folder} -c ssl=on",
            "-w",
            "start",
        )

    def stop(self):
        self.run(self.programs / "pg_ctl", "-D", "data", "-m", "immediate", "-w", "stop")

    def sql(self, statement):
        return subprocess.check_output(["psql", "-At", self.url, "-c", statement], text=True).strip()
