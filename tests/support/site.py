"""A private installation: its own settings and database, the real commands, and a real milter."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from milter_nb.config import load_settings
from milter_nb.milter.client import build_commands
from milter_nb.samples import generate_sample_mail
from milter_nb.server.address import request_headers
from milter_nb.sockets import resolve_socket_address
from tests.support.waiting import wait_until

# Makes commands report a fork from a process with threads, among other deprecated calls.
os.environ["PYTHONWARNINGS"] = "always::DeprecationWarning"

BIN = Path(sys.executable).parent


class Site:
    def __init__(self, root, **settings):
        self.root = Path(root)
        self.root.mkdir(exist_ok=True)
        self.db, self.config = self.root / "db", self.root / "config.toml"
        self._values = {"db": str(self.db), "spool": str(self.root / "spool"), "dkim": False}
        self._folders = 0
        self.configure(**settings)

    def configure(self, **settings):
        self._values |= settings
        lines = (
            f"{name} = {json.dumps(value, default=str, ensure_ascii=False)}\n"
            for name, value in self._values.items()
        )
        self.config.write_text("".join(lines))

    @property
    def settings(self):
        return load_settings(str(self.config))

    def write_folder(self, messages):
        """Write the messages into a new folder."""
        self._folders += 1
        folder = self.root / f"mail-{self._folders}"
        folder.mkdir()
        for number, raw in enumerate(messages):
            (folder / f"{number:05}.eml").write_bytes(raw)
        return folder

    def write_file(self, raw):
        return self.write_folder([raw]) / "00000.eml"

    def build_command(self, program, *arguments):
        return [str(BIN / program), *map(str, arguments), "--config", str(self.config)]

    def run(self, *arguments, program="milter-nb", stdin=b"", status=0):
        result = subprocess.run(
            self.build_command(program, *arguments), input=stdin, capture_output=True, timeout=300
        )
        result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode().replace("\n  ", " ")
        assert not re.search("Traceback|DeprecationWarning", result.stderr), result.stderr
        assert result.returncode == status, result.stdout + result.stderr
        return result

    def train(self, *arguments, **options):
        return self.run(*arguments, program="milter-nb-train", **options)

    def train_samples(self, *arguments, count=200):
        spam, ham = (
            self.write_folder(generate_sample_mail(True, count)),
            self.write_folder(generate_sample_mail(False, count)),
        )
        return self.train("--spam", spam, "--ham", ham, *arguments)

    def score_paths(self, *arguments):
        return [json.loads(line) for line in self.run("score", "--json", *arguments).stdout.splitlines()]

    def get_status(self):
        return json.loads(self.run("status", "--json").stdout)

    @contextmanager
    def run_milter(self, *arguments, listen=None, **popen):
        milter = Milter(listen or f"unix:{self.root}/milter.sock", self.root / "milter.log")
        command = self.build_command("milter-nb", "serve", "--listen", milter.address, *arguments)
        with (
            milter.log_path.open("wb") as log,
            subprocess.Popen(command, stderr=log, **popen) as milter.process,
        ):
            try:
                wait_until(
                    lambda: "listening on" in milter.read_log() or milter.process.poll() is not None, 180
                )
                assert milter.process.poll() is None, milter.read_log()
                yield milter
            finally:
                milter.process.terminate()


class Milter:
    def __init__(self, address, log_path):
        self.address, self.log_path = address, log_path

    def read_log(self):
        return self.log_path.read_text()

    def tag_message(self, raw, recipient=b"reader@example.org"):
        return request_headers(self.address, build_commands(raw, recipient))

    def connect(self):
        family, socket_address = resolve_socket_address(self.address)
        connection = socket.socket(family)
        connection.settimeout(30)
        connection.connect(socket_address)
        return connection

    def reload(self, site, **settings):
        """Change the settings and send SIGHUP. Return the line that the milter logs."""

        def list_reload_lines():
            return re.findall(r"(?m)^(?:reloaded|warning: the old settings).*", self.read_log())

        before = len(list_reload_lines())
        site.configure(**settings)
        self.process.send_signal(signal.SIGHUP)
        return wait_until(lambda: list_reload_lines()[before:], 30, self.read_log)[0]

    def list_children(self):
        pid = self.process.pid
        return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
