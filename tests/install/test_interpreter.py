"""Whether a unit can reach the interpreter of its venv."""

import pytest

from milter_nb.host import systemd


@pytest.fixture
def venv(tmp_path, monkeypatch):
    """A venv whose python is a link to opt/python. `home` stands for the directories that ProtectHome hides."""
    monkeypatch.setattr(systemd, "_HIDDEN_DIRECTORIES", {"ProtectHome": (str(tmp_path / "home"),)})
    # pytest's own directories have mode 0700.
    walk = systemd._walk_components
    monkeypatch.setattr(
        systemd,
        "_walk_components",
        lambda path: (component for component in walk(path) if tmp_path in component.parents),
    )
    for name in "venv", "venv/bin", "opt", "home":
        (tmp_path / name).mkdir()
        (tmp_path / name).chmod(0o755)
    for name in "venv/pyvenv.cfg", "venv/bin/milter-nb", "opt/python":
        (tmp_path / name).touch()
        (tmp_path / name).chmod(0o755)
    (tmp_path / "home/pyenv").symlink_to("../opt")
    return tmp_path / "venv"


@pytest.mark.parametrize(
    ("target", "protect_home", "mode", "expected"),
    [
        ("../../opt/python", "yes", 0o755, None),
        ("../../home/pyenv/python", "yes", 0o755, "/home, which ProtectHome hides."),
        ("../../home/pyenv/python", "read-only", 0o755, None),
        ("../../opt/python", "yes", 0o750, "/opt has mode 0750."),
        ("../../opt/deleted", "yes", 0o755, "/opt/deleted does not exist."),
        ("python", "yes", 0o755, "/python does not exist."),
    ],
)
def test_diagnose_interpreter(venv, target, protect_home, mode, expected):
    (venv / "bin/python").symlink_to(target)
    (venv.parent / "opt").chmod(mode)
    unit = {"ExecStart": [f"{venv}/bin/milter-nb", "serve"], "ProtectHome": [protect_home]}
    error = systemd.diagnose_interpreter(unit)
    assert error.endswith(expected) if expected else error is None
