"""Implements the actions of the `setup` command."""

import os
import re
import textwrap
from collections.abc import Iterable
from pathlib import Path

import click

from milter_nb.cli import terminal
from milter_nb.cli.manual import generate_manual_files
from milter_nb.cli.train import milter_nb_train
from milter_nb.config import ADDRESS_FILE, DEFAULT_FILE, load_settings
from milter_nb.errors import CompilationError, ConfigError
from milter_nb.host import systemd
from milter_nb.host.dovecot import Doveconf, find_program, read_doveconf
from milter_nb.host.postfix import Postconf
from milter_nb.install import steps
from milter_nb.install.addresses import AddressImport
from milter_nb.install.manifest import Manifest
from milter_nb.install.templates import RenderedFile, render_templates
lazy from milter_nb.compilation.compiler import fill_shared_cache


class Installer:
    """Lists, writes and removes the system files under `root`.

    `main_command` is the `milter-nb` group, from which the manual page and shell completion are generated.
    The other parameters are the options of `setup`; None keeps the current or default value.
    """

    def __init__(
        self,
        main_command: click.Command,
        root: str,
        header_prefix: str | None,
        filing: bool | None,
        unsure: bool | None,
        postfix_directory: str | None,
        dovecot_file: str | None,
    ) -> None:
        self._main_command = main_command
        self._manifest = manifest = Manifest(Path(root))
        self._config = manifest.resolve_path(DEFAULT_FILE)
        config_path = str(self._config) if os.path.exists(self._config) else os.devnull
        self._current_settings, self._settings = (
            load_settings(config_path),
            load_settings(config_path, header_prefix=header_prefix),
        )
        self._filing = manifest.is_filing if filing is None else filing
        self._unsure = manifest.is_unsure_enabled if unsure is None else unsure
        self._postfix_directory = postfix_directory
        rooted_config = manifest.resolve_path("/etc/dovecot/dovecot.conf")
        self._dovecot_file = dovecot_file or (
            str(rooted_config) if root != "/" and rooted_config.exists() else None
        )

    def print_files(self, name: str | None) -> None:
        """Print the file called `name`, or list all files if `name` is None."""
        files = self._build_files(self._read_dovecot_config())
        if not name:
            for file in files.values():
                terminal.print_paragraph(
                    str(self._manifest.resolve_path(file.path)), f"{file.name} ".ljust(20)
                )
            terminal.print_paragraph()
            terminal.print_paragraph("Nothing was written. Add --write, or --print NAME.")
        elif name in files:
            click.echo(files[name].text, nl=False)
        else:
            raise click.UsageError(f"no file is named {name!r}. `milter-nb setup` lists the names.")

    def write_files(self) -> None:
        manifest, doveconf, instances = (
            self._manifest,
            self._read_dovecot_config(),
            self._find_postfix_instances(),
        )
        files = self._build_files(doveconf)
        if self._settings != self._current_settings and not manifest.may_write(files[DEFAULT_FILE.name]):
            raise ConfigError(
                f"you have edited {self._config}, so set header_prefix there, "
                "and repeat the command without --header-prefix. Nothing was written."
            )
        os.umask(0o022)  # The services and Dovecot's users must be able to read these.
        for file in files.values():
            if manifest.may_write(file):
                manifest.write_file(file)
                terminal.print_paragraph(str(manifest.resolve_path(file.path)), "wrote   ")
            else:
                self._print_kept(file.path, f"edited; compare with `milter-nb setup --print {file.name}`")
        self._remove_files(set(manifest.digests) - {file.path for file in files.values()}, [])
        if manifest.root == Path("/"):  # The cache is in this installation, which is not under another root.
            _compile_kernels()
        _print_steps(
            steps.build_install_steps(self._settings, instances[0] if instances else None, doveconf, manifest)
        )
        if error := systemd.diagnose_interpreter(
            systemd.read_unit_settings("milter-nb.service", manifest.root)
        ):
            if manifest.root == Path("/"):
                raise ConfigError(
                    f"{error} {systemd.INTERPRETER_REMEDY} Do not run the commands above until then."
                )
            terminal.print_warning(f"Warning: {error} {systemd.INTERPRETER_REMEDY}")

    def remove_files(self) -> None:
        settings, manifest, instances = self._settings, self._manifest, self._find_postfix_instances()
        if not manifest.digests:
            terminal.print_paragraph(f"Nothing that setup wrote is left under {manifest.root}.")
        blockers = [
            *(
                blocker
                for instance in instances
                for blocker in steps.find_postfix_blockers(settings.listen, instance, manifest)
            ),
            *steps.find_service_blockers(read_doveconf(self._dovecot_file), manifest),
        ]
        blockers = [blocker for blocker in blockers if blocker.paths]
        self._remove_files(set(manifest.digests), blockers)
        if blockers:
            retry_step = steps.Step("Remove the rest.", ["milter-nb setup --remove"])
            _print_steps([*(blocker.step for blocker in blockers), retry_step])
            raise ConfigError("some files are still in use, and were kept. Run the commands above.")
        terminal.print_paragraph()
        terminal.print_paragraph(
            f"Text from your users' mail is still stored in {settings.db} and {settings.spool}, "
            "and in any backup. Delete those yourself."
        )

    def _read_dovecot_config(self) -> Doveconf | None:
        return read_doveconf(self._dovecot_file, without="milter-nb")

    def _build_files(self, doveconf: Doveconf | None) -> dict[str, RenderedFile]:
        files = [
            *render_templates(self._settings, doveconf, filing=self._filing, unsure=self._unsure),
            *generate_manual_files([self._main_command, milter_nb_train]),
        ]
        if instances := self._find_postfix_instances():
            table = AddressImport(instances[0], self._dovecot_file, self._settings).table
            files.append(RenderedFile(ADDRESS_FILE.name, str(ADDRESS_FILE), table.format_json()))
        return {file.name: file for file in files}

    def _find_postfix_instances(self) -> list[Postconf]:
        """Return all Postfix instances, starting with the one to add the milter to."""
        directories = [
            str(file.parent) for file in sorted(self._manifest.resolve_path("/etc").glob("postfix*/main.cf"))
        ]
        directories.sort(key=len)
        explicit_directory = self._postfix_directory or os.environ.get("MAIL_CONFIG")
        return (
            [*map(Postconf, dict.fromkeys(filter(None, [explicit_directory, *directories])))]
            if find_program("postconf")
            else []
        )

    def _remove_files(self, paths: set[str], blockers: Iterable[steps.RemovalBlocker]) -> None:
        reasons = {path: blocker.reason for blocker in blockers for path in blocker.paths}
        for path in sorted(paths):
            if path in reasons:
                self._print_kept(path, reasons[path])
            elif self._manifest.is_edited(path):
                self._manifest.remove_entry(path)
                self._print_kept(path, "edited; delete it yourself")
            else:
                self._manifest.remove_file(path)
                terminal.print_paragraph(str(self._manifest.resolve_path(path)), "removed ")

    def _print_kept(self, path: str, reason: str) -> None:
        terminal.print_paragraph(f"{self._manifest.resolve_path(path)} ({reason})", "kept    ")


def _compile_kernels() -> None:
    try:
        fill_shared_cache()
    except CompilationError as error:
        terminal.print_warning(f"Warning: {error} Until then, each service compiles its own copy.")


def _print_steps(next_steps: Iterable[steps.Step]) -> None:
    """Print `next_steps` in a form that can be pasted into a shell."""
    click.echo("\n# Now run these as root.")
    for purpose, commands in next_steps:
        click.echo("\n" + "\n".join(terminal.wrap_text(purpose, "# ", "# ")))
        for command in commands:
            width = terminal.WIDTH - (len(command) > terminal.WIDTH) * len(" \\")
            # A line continuation is literal inside single quotes, so NUL masks the spaces there.
            masked = re.sub("'[^']*'", lambda quoted: quoted[0].replace(" ", "\0"), command)
            lines = textwrap.wrap(masked, width, break_long_words=False, break_on_hyphens=False)
            click.echo(" \\\n".join(lines).replace("\0", " "))
