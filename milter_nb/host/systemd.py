"""Reads the installed units. It works whether or not systemd is running."""

import re
import stat
import subprocess
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from milter_nb.host.dovecot import find_program

PACKAGE_DIRECTORY = Path(__file__).parent.parent
SCRIPTS_DIRECTORY = sysconfig.get_path("scripts")
UNIT_DIRECTORY = "/usr/local/lib/systemd/system"

_DIRECTORIES = ("/etc/systemd/system", "/run/systemd/system", UNIT_DIRECTORY, "/usr/lib/systemd/system")
_HIDDEN_DIRECTORIES = {"ProtectHome": ("/home", "/root", "/run/user"), "PrivateTmp": ("/tmp", "/var/tmp")}
INTERPRETER_REMEDY = (
    "Install Python 3.15 under /opt, readable by all users, rebuild /opt/milter-nb with it, "
    "and run `milter-nb setup --write` from there. See Install in docs/operating.md."
)


def read_unit_settings(unit: str, root: Path = Path("/")) -> dict[str, list[str]]:
    """Return the words of each setting of `unit`, including drop-ins. Empty if the unit does not exist."""
    directories = [root / directory.lstrip("/") for directory in _DIRECTORIES]
    files = [path for directory in directories if (path := directory / unit).exists()][:1]
    drop_ins = {path.name: path for each in directories[::-1] for path in each.glob(f"{unit}.d/*.conf")}
    settings: dict[str, list[str]] = {}
    for file in files and [*files, *map(drop_ins.__getitem__, sorted(drop_ins))]:
        text = file.read_text(errors="replace").replace("\\\n", " ")
        for name, value in re.findall(r"(?m)^[ \t]*(\w+)[ \t]*=(.*)", text):
            settings[name] = [*settings.get(name, []), *value.split()] if value.strip() else []
    return settings


def may_write(unit: dict[str, list[str]], directory: Path) -> bool:
    """Return whether the sandbox of `unit` leaves `directory` writable."""
    if unit.get("ProtectSystem", [])[-1:] != ["strict"]:
        return True
    allowed = [word.strip('"').lstrip("-+") for word in unit.get("ReadWritePaths", [])]
    for kind, base_directory in (("Runtime", "/run"), ("State", "/var/lib"), ("Cache", "/var/cache")):
        allowed += (f"{base_directory}/{name}" for name in unit.get(f"{kind}Directory", []))
    return any(directory.resolve().is_relative_to(Path(path).resolve()) for path in allowed)


def diagnose_interpreter(unit: dict[str, list[str]]) -> str | None:
    """Return why the unit cannot load the venv that its ExecStart names, or None if it can."""
    if not unit.get("ExecStart"):
        return None
    program = Path(unit["ExecStart"][0].lstrip("@-:+!"))
    required = [program]
    if (program.parent.parent / "pyvenv.cfg").exists():
        required.append(program.with_name("python"))
    if program.parent == Path(SCRIPTS_DIRECTORY):  # An editable install keeps the package outside the venv.
        required.append(PACKAGE_DIRECTORY)
    hidden = {
        Path(directory): setting
        for setting, directories in _HIDDEN_DIRECTORIES.items()
        if unit.get(setting, ["no"])[-1:] not in ([], ["no"], ["false"], ["off"], ["0"], ["read-only"])
        for directory in directories
    }
    for path in filter(Path.is_absolute, required):
        failure = f"The services cannot start, because they cannot reach {path}"
        if not path.exists():  # Also true of a symlink loop, which would recurse forever below.
            return f"{failure}: {path.resolve()} does not exist."
        for component in _walk_components(path):
            if component in hidden:
                return f"{failure}: it leads through {component}, which {hidden[component]} hides."
            if not (mode := stat.S_IMODE(component.stat().st_mode)) & stat.S_IXOTH:
                return f"{failure}: {component} has mode {mode:04o}."
    return None


def _walk_components(path: Path) -> Iterator[Path]:
    """Yield each path that the kernel visits to open `path`. `resolve` would skip intermediate links."""
    for component in (*reversed(path.parents), path):
        if component.is_symlink():
            yield from _walk_components(component.parent / component.readlink())
        else:
            yield component.resolve()


def query_unit_state(query: str, unit: str) -> str:
    """Return the output of `systemctl query unit`, where `query` is is-enabled or is-active, or ""."""
    program = find_program("systemctl")
    if not program:
        return ""
    return subprocess.run([program, query, unit], capture_output=True, errors="replace").stdout.strip()
