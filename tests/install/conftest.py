"""A temporary overlay of this system, in its own mount, network, IPC and PID namespaces."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.doctor import list_problems
from tests.support.site import BIN

_REQUIRED_PROGRAMS = (
    "ip",
    "unshare",
    "nsenter",
    "setpriv",
    "systemd-sysusers",
    "systemd-tmpfiles",
    "postconf",
    "sievec",
    "systemctl",
)
_UNSHARE = ["unshare", "--mount", "--net", "--ipc", "--pid", "--mount-proc", "--kill-child"]
_OVERLAY_SCRIPT = """
set -eu
ip link set lo up
mount -t tmpfs -o mode=755 tmpfs /run
# An overlay hides the mounts below it, and the Debian 13 chroot has this Python and this checkout as mounts.
bind() { if mountpoint -q "$1"; then mount --mkdir --bind "$1" "$2"; fi; }
bind "$PYTHON_PREFIX" /run/python
bind "$CHECKOUT" /run/checkout
for directory; do
    layer=$(mktemp -d /run/layer.XXXXXX)
    mkdir "$layer/upper" "$layer/work"
    mount -t overlay -o "lowerdir=$directory,upperdir=$layer/upper,workdir=$layer/work" overlay "$directory"
    chmod 755 "$directory"
done
bind /run/python "$PYTHON_PREFIX"
bind /run/checkout "$CHECKOUT"
echo ready
read -r _
"""
_VENDOR_UNITS = "/usr/lib/systemd/system"
_SANDBOX_DROP_IN = f"{_VENDOR_UNITS}/milter-nb.service.d/00-sandbox.conf"
_POSTFIX_FILES = {
    "main.cf": "compatibility_level = 3.6\nmyhostname = mx.example.org\nmailbox_transport = lmtp:unix:private/lmtp\n",
    "master.cf": "smtp inet n - y - - smtpd\n",
}


class System:
    """Runs commands and accesses files in the namespaces of the process `pid`."""

    def __init__(self, pid):
        self._nsenter_command = ["nsenter", "--target", pid, "--mount", "--net", "--ipc", "--pid"]
        self._environment = {"PATH": f"{BIN}:/usr/sbin:/usr/bin:/sbin:/bin"}
        self._root = Path(f"/proc/{pid}/root")

    def resolve_path(self, inner_path):
        return self._root / inner_path.lstrip("/")

    def start_script(self, script, **options):
        return subprocess.Popen(
            [*self._nsenter_command, "sh", "-ec", script], env=self._environment, text=True, **options
        )

    def run_script(self, script, status=0):
        process = self.start_script(script, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        output = process.communicate(timeout=300)[0]
        assert process.returncode == status, output
        return output

    def run_setup_steps(self, setup_output):
        """Run the commands in `setup_output` that need no running server."""
        for command in setup_output.partition("# Now run")[2].replace("\\\n", "").splitlines():
            if command.startswith(("systemd-", "postconf ", "sed ", "rm ", "sievec ")):
                self.run_script(command)
            elif command.startswith(("systemctl enable", "systemctl disable")):
                self.run_script(command.replace(" --now", ""))

    def run_doctor(self):
        """Return doctor's errors and warnings, each on one line with its remedy."""
        return list_problems(self.run_script("milter-nb doctor || test $? = 1"))


@pytest.fixture(scope="module")
def system():
    if os.geteuid() != 0 or not all(map(shutil.which, _REQUIRED_PROGRAMS)):
        pytest.skip(f"needs root, and {', '.join(_REQUIRED_PROGRAMS)}")
    if os.path.exists("/etc/milter-nb"):
        pytest.skip("needs a system on which milter-nb is not set up")
    # The service users must be able to read this Python and this checkout, even below a private home
    # directory.
    required_paths = (
        Path(sys.executable).resolve(),
        Path(sys.base_prefix),
        BIN / "python",
        Path(__file__).resolve(),
    )
    private_directories = {
        directory
        for path in required_paths
        for directory in path.parents
        if not directory.stat().st_mode & 0o001
    }
    directories = ["/etc", "/var", "/usr/local", _VENDOR_UNITS, *sorted(private_directories)]
    command = [*_UNSHARE, "sh", "-c", _OVERLAY_SCRIPT, "sh", *directories]
    environment = os.environ | {"PYTHON_PREFIX": sys.base_prefix, "CHECKOUT": str(Path(__file__).parents[2])}
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as namespace_process:
        if namespace_process.stdout.readline() != b"ready\n":
            pytest.skip("needs namespaces and overlayfs")
        system = System(
            Path(f"/proc/{namespace_process.pid}/task/{namespace_process.pid}/children").read_text().strip()
        )
        for name, text in _POSTFIX_FILES.items():
            system.resolve_path(f"/etc/postfix/{name}").write_text(text)
            # Postfix delays reading a recently modified file.
            os.utime(system.resolve_path(f"/etc/postfix/{name}"), (0, 0))
        # This Python and this checkout may be under /root or /tmp, which the shipped unit hides.
        system.resolve_path(_SANDBOX_DROP_IN).parent.mkdir()
        system.resolve_path(_SANDBOX_DROP_IN).write_text("[Service]\nProtectHome=read-only\nPrivateTmp=no\n")
        yield system
