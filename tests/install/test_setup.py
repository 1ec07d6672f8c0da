"""`milter-nb setup`, and what it writes, checked by the programs that read each file."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import tomllib
from dataclasses import fields

import pytest

from milter_nb.cli.commands import milter_nb
from milter_nb.config import Settings, load_settings
from tests.support.dovecot import IS_24, SHIPPED_CONFIG
from tests.support.site import BIN

CONFIG, UNITS = "etc/milter-nb/config.toml", "usr/local/lib/systemd/system"
JUNK_RULE = "etc/dovecot/milter-nb/junk.sieve"


def require_program(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


def run_command(*command, status=0, **options):
    result = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert result.returncode == status, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    result.stderr = " ".join(result.stderr.split())
    return result


def run_setup(root, *arguments, **options):
    return run_command(BIN / "milter-nb", "setup", "--root", root, *arguments, **options)


@pytest.fixture
def root(tmp_path):
    run_setup(tmp_path, "--write", umask=0o077)
    return tmp_path


def test_listing_writes_nothing_and_names_what_is_written(tmp_path):
    listed = dict(re.findall(r"(\S+)\s+(/\S+)", run_setup(tmp_path).stdout))
    assert not [*tmp_path.iterdir()]
    run_setup(tmp_path, "--write")
    written = {str(path) for path in tmp_path.rglob("*") if path.is_file() and path.name != "written.json"}
    assert written == set(listed.values())
    checkout = os.path.dirname(__file__) + "/../.."
    assert {
        name
        for part in ("contrib", "systemd")
        for *_, names in os.walk(f"{checkout}/{part}")
        for name in names
    } < set(listed)
    printed = run_setup(tmp_path, "--print", "milter-nb.service").stdout
    assert f"ExecStart={BIN}/milter-nb serve" in printed
    assert printed == (tmp_path / UNITS / "milter-nb.service").read_text()


def test_modes_do_not_depend_on_the_umask(root):
    for path in root.rglob("*"):
        assert path.stat().st_mode & 0o777 == (
            0o755 if path.is_dir() or path.name == "spool-correction" else 0o644
        )


def test_the_prefix_is_substituted_persisted_and_changed(root):
    for arguments, prefix in (
        (["--header-prefix", "X-NB-"], "X-NB-"),
        ([], "X-NB-"),
        (["--header-prefix", "X-Spam-"], "X-Spam-"),
    ):
        run_setup(root, "--write", *arguments)
        assert load_settings(str(root / CONFIG)).header_prefix == prefix
        assert set(re.findall(r"X-\w+-", (root / JUNK_RULE).read_text())) == {prefix}


def test_filing_stays_off_until_it_is_turned_on(root):
    for arguments, is_filing in (["--no-filing"], False), ([], False), (["--filing"], True), ([], True):
        run_setup(root, "--write", *arguments)
        assert ("fileinto" in (root / JUNK_RULE).read_text()) == is_filing


@require_program("doveconf")
def test_the_printed_command_leaves_one_include_for_this_version_on_the_last_line(root):
    other = f"dovecot-{'2.3' if IS_24 else '2.4'}.conf"
    versions = "dovecot_config_version = 2.4.0\ndovecot_storage_version = 2.4.0\n" * IS_24
    config, site_include = root / "etc/dovecot/dovecot.conf", "!include_try milter-nb-site.conf"
    config.write_text(f"{versions}!include milter-nb/{other}\n{site_include}")
    command = re.search(r"(?ms)^sed .*?[^\\]$", run_setup(root, "--write").stdout)[0]
    for _ in range(2):
        run_command("sh", "-c", command)
        assert (
            config.read_text()
            == f"{versions}{site_include}\n!include_try /etc/dovecot/milter-nb/{SHIPPED_CONFIG}\n"
        )


def test_unsure_persists_until_it_is_disabled_and_its_file_is_still_updated(root):
    config = root / "etc/dovecot/milter-nb" / SHIPPED_CONFIG
    for index, (arguments, expected) in enumerate(
        [([], False), (["--unsure"], True), ([], True), (["--no-unsure"], False), ([], False)]
    ):
        (root / CONFIG).write_text(f'junk_folder = "Spam{index}"\n')
        run_setup(root, "--write", *arguments)
        assert f'"Spam{index}"' in config.read_text()
        assert ("unsure.sieve" in config.read_text()) == expected
        assert ('"Unsure"' in config.with_name("learn-ham.sieve").read_text()) == expected


def test_removal_leaves_only_what_was_edited(root):
    (root / JUNK_RULE).write_text("keep;\n")
    (root / "etc/dovecot/milter-nb/learn-ham.svbin").touch()
    run_setup(root, "--remove")
    assert {path.name for path in root.rglob("*") if path.is_file()} == {"junk.sieve"}
    assert "Nothing that setup wrote" in run_setup(root, "--remove").stdout


@pytest.mark.parametrize("action", ["--write", "--remove"])
def test_a_recorded_postfix_table_is_never_deleted(root, action):
    table, manifest = (
        root / "etc/postfix/milter-nb.header_checks",
        root / "usr/local/share/milter-nb/written.json",
    )
    table.parent.mkdir()
    table.touch()
    entry = {f"/{table.relative_to(root)}": hashlib.sha256().hexdigest()}
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | entry))
    assert "header_checks" not in run_setup(root, action).stdout
    assert table.exists()


def test_edited_files_are_kept_and_the_settings_are_followed(root):
    edits = {
        root / CONFIG: 'db = "/srv/nb"\nspool = "/srv/moves"\nlisten = "unix:/run/milter-nb/a"\n',
        root / JUNK_RULE: "keep;\n",
        root / "etc/postfix/main.cf": "myhostname = mx.example.org\n",
    }
    (root / "etc/postfix").mkdir()
    for path, text in edits.items():
        path.write_text(text)
    assert run_setup(root, "--write").stdout.split().count("kept") == 2
    assert (
        "set header_prefix there" in run_setup(root, "--write", "--header-prefix", "X-NB-", status=1).stderr
    )
    assert {path: path.read_text() for path in edits} == edits
    assert "ReadWritePaths=/srv/nb /srv/moves\n" in (root / UNITS / "milter-nb-train.service").read_text()
    assert (
        "ReadWritePaths=-/run/milter-nb -/srv/nb/live\n" in (root / UNITS / "milter-nb.service").read_text()
    )
    assert "spool=/srv/moves\n" in (root / "etc/dovecot/milter-nb/spool-correction").read_text()


def test_bad_input_is_explained(root):
    assert "lists the names" in run_setup(root, "--print", "nothing", status=2).stderr
    assert "prefix must be" in run_setup(root, "--header-prefix", "X/", status=2).stderr
    assert "cannot write" in run_setup(root / CONFIG, "--write", status=1).stderr
    (root / CONFIG).write_text('spool = "/srv/a b"\n')
    assert "no spaces" in run_setup(root, "--write", status=1).stderr
    (root / CONFIG).write_text('junk_folder = ".Spam"\n')
    assert "that mail clients show" in run_setup(root, "--write", status=1).stderr
    assert "only one" in run_setup(root, "--write", "--remove", status=2).stderr


def test_the_configuration_shows_every_setting_with_its_default_or_an_example(root):
    path = root / CONFIG
    assert load_settings(str(path)) == Settings()
    path.write_text(re.sub(r"(?m)^#(?=\w)", "", path.read_text()))
    assert set(tomllib.loads(path.read_text())) == {setting.name for setting in fields(Settings)}
    documented_settings = load_settings(str(path))
    for setting in fields(Settings):
        assert setting.default in (None, getattr(documented_settings, setting.name)), setting.name


@require_program("systemd-analyze")
@require_program("man")
def test_systemd_accepts_the_units(root):
    environment = os.environ | {"MANPATH": f"{root}/usr/local/share/man"}
    result = run_command("systemd-analyze", "verify", *(root / UNITS).iterdir(), env=environment)
    assert "milter-nb" not in result.stdout + result.stderr


@require_program("systemd-analyze")
@pytest.mark.parametrize(
    ("unit", "max_exposure"), [("", 2.0), ("-relay", 2.0), ("-train", 3.0), ("-corrections", 3.0)]
)
def test_each_units_exposure_score_is_within_its_limit(root, unit, max_exposure):
    report = run_command(
        "systemd-analyze", "security", "--offline=true", root / UNITS / f"milter-nb{unit}.service"
    ).stdout
    assert float(re.search(r"Overall exposure level.*: ([\d.]+)", report)[1]) <= max_exposure


@require_program("man")
def test_the_manual_pages_list_every_command_and_option(root):
    def render_page(name):
        environment = os.environ | {"MANWIDTH": "200", "LC_ALL": "C"}
        result = run_command("man", "--warnings", "-M", root / "usr/local/share/man", name, env=environment)
        assert not result.stderr
        return result.stdout

    text = render_page("milter-nb")
    for name, command in milter_nb.commands.items():
        assert f"milter-nb {name} [OPTIONS]" in text
        assert all(
            option in text
            for parameter in command.params
            for option in parameter.opts
            if option.startswith("-")
        )
    assert re.search(r"--erase-user ADDRESS\s+Erase all", render_page("milter-nb-train"))


@require_program("bash")
@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("milter-nb doc", "doctor"),
        ("milter-nb setup --wr", "--write"),
        ("milter-nb-train --model be", "bernoulli"),
    ],
)
def test_bash_completes_commands_options_and_values(root, words, expected):
    script = """
        source "$0/usr/local/share/bash-completion/completions/$1"
        COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
        $(complete -p "$1" | sed 's/.*-F //')
        echo "${COMPREPLY[@]}"
    """
    environment = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"}
    assert run_command("bash", "-c", script, root, *words.split(), env=environment).stdout.split() == [
        expected
    ]
