"""Human-readable output fits in 80 columns and wraps between words."""

import os
import pty
import re
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from milter_nb.cli import terminal
from milter_nb.cli.commands import milter_nb
from milter_nb.samples import generate_sample_mail
from tests.support.dovecot import IS_24
from tests.support.site import BIN

LONG_MESSAGE = (
    f"From: {'Bartholomew ' * 30}<{'x' * 150}@example.net>\nSubject: {'限定セール' * 40} `{'a b ' * 40}`\n"
    f"Received: from {'relay.' * 40}example by mx.example.org\nContent-Type: text/html; charset=utf-8\n\n"
    f'{"無料" * 200} {"W" * 300} <a href="http://{"host." * 40}example/">click</a>\n'
).encode()


def assert_fits_terminal(output):
    """Assert that only paths and commands, which are never wrapped, exceed 80 columns in `output`."""
    wide = [line for line in output.splitlines() if cell_len(line) > 80]
    assert not [line for line in wide if cell_len(re.sub(r"\S*/\S*|`.*`", "", line)) > 40], wide
    assert not re.search(r"[a-z]-\n", output), output


@given(st.lists(st.text("ab-/語é", min_size=1, max_size=30), min_size=1, max_size=40))
def test_wrapping_keeps_every_word_whole(words):
    lines = terminal.wrap_text(" ".join(words), "Label: ", "  ")
    assert " ".join(lines).split() == ["Label:", *words]
    assert max(map(cell_len, lines)) <= 80


@given(st.text(max_size=200), st.integers(2, 80))
def test_clipped_text_is_printable_and_fits(text, width):
    clipped = terminal.truncate_text(text, width)
    assert clipped.isprintable()
    assert cell_len(clipped) <= width


def test_a_command_is_not_broken():
    assert (
        terminal.wrap_text("word " * 14 + "run `milter-nb setup --write`.")[1] == "`milter-nb setup --write`."
    )


@pytest.mark.parametrize(
    "command",
    [["milter-nb-train"], ["milter-nb"], *(["milter-nb", name] for name in milter_nb.commands)],
    ids=" ".join,
)
def test_help_and_usage_errors_fit_the_terminal(command):
    program = [BIN / command[0], *command[1:]]
    help_text = subprocess.check_output([*program, "--help"], text=True)
    assert_fits_terminal(help_text)
    assert not re.search(r"[a-z]\.\.\.\n", help_text), "a summary is cut short"
    result = subprocess.run([*program, "--con"], capture_output=True, text=True)
    assert result.returncode == 2
    assert_fits_terminal(result.stderr)


def test_score_gives_a_long_path_its_own_line_only_on_a_terminal(trained):
    path = trained.write_file(LONG_MESSAGE).rename(trained.root / ("m" * 60))
    master_fd, slave_fd = pty.openpty()
    subprocess.run(trained.build_command("milter-nb", "score", path), stdout=slave_fd, check=True)
    assert os.read(master_fd, 1000).decode().splitlines()[1] == f"  {path}"
    os.close(master_fd)
    os.close(slave_fd)
    assert len(trained.run("score", path).stdout.splitlines()) == 1


def build_server_options(root):
    """Return options that keep a command from reading this machine's Postfix and Dovecot settings."""
    return "--postfix-config", root, "--dovecot-config", root / "dovecot.conf"


@pytest.mark.parametrize("actions", [[[]], [["--write"], ["--write"], ["--remove"]]])
def test_setup(tmp_path, actions):
    for name in "main.cf", "master.cf":
        (tmp_path / name).touch()
    versions = "dovecot_config_version = 2.4.0\ndovecot_storage_version = 2.4.0\n"
    (tmp_path / "dovecot.conf").write_text(versions * IS_24)
    for action in actions:
        command = [
            BIN / "milter-nb",
            "setup",
            "--root",
            tmp_path / "root",
            *build_server_options(tmp_path),
            *action,
        ]
        assert_fits_terminal(subprocess.check_output(command, stderr=subprocess.STDOUT, text=True))


def test_every_command_exits_with_the_expected_status_and_fits_the_terminal(trained):
    spam, ham = (
        trained.write_folder([*generate_sample_mail(label, 30, seed=4), LONG_MESSAGE + b"%d" % label])
        for label in (True, False)
    )
    long_message, backup = trained.write_file(LONG_MESSAGE), trained.root / "backup"
    user = "a-rather-long-name.of-a-user@a-department.example.org"
    trained.configure(allow=["example.net"])
    with trained.run_milter() as milter:
        milter.tag_message(LONG_MESSAGE)
    output = ""
    for expected_status, program, *arguments in (
        (0, "milter-nb-train", "--user", user, "--spam", spam, "--ham", ham),
        (0, "milter-nb-train", "--spam", long_message, "--ham", long_message),
        (1, "milter-nb-train", "--spam", trained.root / "absent"),
        (2, "milter-nb-train", "--model", "an-unheard-of-model"),
        (0, "milter-nb", "status"),
        (0, "milter-nb", "score", long_message),
        (0, "milter-nb", "explain", long_message),
        (1, "milter-nb", "explain", "--queue-id", "4cXk2z0vQzz9sSd7"),
        (0, "milter-nb", "lessons"),
        (0, "milter-nb", "lessons", "--user", user),
        (0, "milter-nb", "report"),
        (0, "milter-nb", "evaluate", "--spam", spam, "--ham", ham, "--folds", 2),
        (0, "milter-nb", "backup", backup),
        (0, "milter-nb", "restore", backup),
        (1, "milter-nb", "restore", long_message),
        (
            1,
            "milter-nb",
            "doctor",
            *build_server_options(trained.root),
            "--listen",
            f"unix:{trained.root}/none",
        ),
        (1, "milter-nb", "relay"),
        (2, "milter-nb", "serve", "--listen", "8891"),
        (0, "milter-nb-train", "--undo", "--user", user, "--since", "2020-01-01"),
        (0, "milter-nb-train", "--erase-user", user),
    ):
        result = subprocess.run(trained.build_command(program, *arguments), capture_output=True, text=True)
        assert result.returncode == expected_status, (program, arguments, result.stderr)
        assert "Traceback" not in result.stderr, result.stderr
        assert "No such option" not in result.stderr
        output += result.stdout + result.stderr
    assert_fits_terminal(output)
