"""Adapts the shipped Dovecot settings and Sieve scripts to a site's mailboxes and existing rules."""

import re
from itertools import count, takewhile

from milter_nb.config import Settings
from milter_nb.errors import ConfigError
from milter_nb.host.dovecot import UNNAMED_NAMESPACE, Doveconf

DIRECTORY = "/etc/dovecot/milter-nb"
LEGACY_LINK = "/etc/dovecot/conf.d/95-milter-nb.conf"  # Loads our file too early, so `setup` has it removed.
HOOK = "spool-correction"
FILING_OFF = "# Filing is off. `milter-nb setup --write --filing` turns it on.\n"
_EXTENSIONS = "copy environment fileinto ihave imapsieve mailbox variables vnd.dovecot.imapsieve"


def resolve_junk_mailbox(settings: Settings, site: Doveconf) -> str:
    """Return the name of the Junk mailbox as IMAP clients see it, with its namespace prefix."""
    prefix = site.get(site.inbox_namespace, "prefix")
    marked = [
        mailbox
        for mailbox in site.iter_special_mailboxes()
        if "\\junk" in mailbox.special_uses and mailbox.name.startswith(prefix)
    ]
    # Dovecot's example settings mark Junk everywhere, so a second name is the site's own choice.
    marked.sort(key=lambda mailbox: (not mailbox.is_automatic, mailbox.name == f"{prefix}Junk"))
    name = (settings.junk_folder or "").strip() or (marked[0].name if marked else "Junk")
    if name.upper().startswith(prefix.upper()):
        name = name[len(prefix) :]
    if re.search(r'["\\$%*]|^\.|^(?i:inbox)?$', name):
        raise ConfigError(
            f"{name!r} cannot be the Junk folder. Set junk_folder to a name that mail clients show, "
            'such as "Spam", with none of " \\ $ % *.'
        )
    return prefix + name


def adapt_template(name: str, text: str, settings: Settings, site: Doveconf, *, unsure: bool) -> str:
    """Return a shipped file's text for this site. `site` is Dovecot's configuration without ours.

    Lines that start with `#unsure#` are enabled if `unsure` is true, and deleted otherwise.
    """
    text = re.sub(r"(?m)^#unsure#(.*\n)", r"\1" if unsure else "", text)
    prefix, junk = site.get(site.inbox_namespace, "prefix"), resolve_junk_mailbox(settings, site)
    if settings.junk_folder:  # An explicit junk_folder overrides special-use attributes.
        text = re.sub(".* :specialuse .*\n", "", text)
    text = text.replace('"Junk"', f'"{junk}"').replace('"Unsure"', f'"{prefix}Unsure"')
    if junk != f"{prefix}Junk":
        text = text.replace("mailbox Junk {", f'mailbox "{junk.removeprefix(prefix)}" {{')
    text = _adapt_namespace(text, site)
    if site_pipe_directory := site.get_sieve_setting(
        "sieve_pipe_bin_dir"
    ):  # Dovecot allows only one, so use the site's.
        text = text.replace(
            f"sieve_pipe_bin_dir = {DIRECTORY}", f"sieve_pipe_bin_dir = {site_pipe_directory}"
        )
    for extension in ("special-use", "vnd.dovecot.pipe"):
        if {extension, f"+{extension}"} & {*site.get_sieve_setting("sieve_extensions").split()}:
            # As a global extension, it would be unavailable to users' scripts.
            text = text.replace(f" +{extension}", "").replace(f"  {extension} = yes\n", "")
    return _merge_site_settings(text, site) if name == "dovecot-2.3.conf" else text


def _adapt_namespace(text: str, site: Doveconf) -> str:
    """Make our namespace block extend the site's inbox namespace, or define one if the site has none."""
    section = site.inbox_namespace
    if section.startswith(UNNAMED_NAMESPACE):
        # A block would define a second namespace with the same prefix, which is fatal at login.
        setting = "# An unnamed namespace cannot be extended, so delivery subscribes our folders.\n"
        return re.sub(r"(?ms)^namespace inbox \{.*?^\}", f"{setting}lda_mailbox_autosubscribe = yes", text)
    label = section.removeprefix("namespace ")
    return text.replace("namespace inbox {", f'namespace "{label}" {{' if " " in label else f"{section} {{")


def list_numbered_settings(site: Doveconf, template: str) -> list[str]:
    """Return the names of the 2.3 settings that match `template`, up to the first gap, as Dovecot does."""
    return list(
        takewhile(site.get_sieve_setting, (_format_setting_name(template, number) for number in count(1)))
    )


def _format_setting_name(template: str, number: int) -> str:
    return template.format(number).replace("before1", "before").replace("after1", "after")


def _merge_site_settings(text: str, site: Doveconf) -> str:
    """In 2.3 the last assignment wins, so use the next free numbers and repeat the site's list values."""
    rule_number = len(list_numbered_settings(site, "imapsieve_mailbox{}_name")) + 1
    text = text.replace("imapsieve_mailbox1_", f"imapsieve_mailbox{rule_number}_")
    used_count = len(list_numbered_settings(site, "sieve_before{}"))
    text = re.sub(
        r"sieve_before(\d?)",
        lambda match: _format_setting_name("sieve_before{}", used_count + int(match[1] or 1)),
        text,
    )
    # A list with no + or - replaces Dovecot's defaults, and may lack what our scripts need.
    site_extensions = site.get_sieve_setting("sieve_extensions").split()
    replaces_defaults = any(word[0] not in "+-" for word in site_extensions)
    missing = [
        f"+{name}"
        for name in _EXTENSIONS.split()
        if replaces_defaults and not {name, f"+{name}"} & {*site_extensions}
    ]
    for setting, additions in (("sieve_plugins", []), ("sieve_global_extensions", missing)):
        if line := re.search(f"{setting} =(.*)", text):
            words = dict.fromkeys([*site.get_sieve_setting(setting).split(), *line[1].split(), *additions])
            text = text.replace(line[0], f"{setting} = {' '.join(words)}")
    return text
