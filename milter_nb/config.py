"""Merges defaults, the TOML file and command-line options into frozen, checked settings."""

import os
import re
import tomllib
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any
lazy from difflib import get_close_matches

from milter_nb.errors import ConfigError, OptionError

DEFAULT_FILE = Path("/etc/milter-nb/config.toml")
ADDRESS_FILE = DEFAULT_FILE.with_name("postfix-addresses.json")
MODELS = ("fused", "bernoulli", "multinomial")
DEFAULT_MODEL = "fused"
DAY = 86_400  # In seconds, for the settings that count days.
_MIN_EXAMPLES = {"fused": (20, 50), "bernoulli": (150, 150), "multinomial": (150, 150)}  # Spam, ham.
_WINDOWS_EXTENSIONS = "bat cmd com cpl exe hta js jse lnk msi pif ps1 scf scr url vbe vbs wsf wsh"
REDIS_ROLES = ("trainer", "member")
QUEUE_ID = "/{queue_id}"  # The required suffix of each entry in trusted_authserv_ids.


def _define_setting(default: Any, expected: str, is_valid: Callable[[Any], object]) -> Any:
    """Return a dataclass field checked by `is_valid`. `expected` describes the valid values in errors."""
    return field(default=default, metadata={"expected": expected, "is_valid": is_valid})


def _define_string(default: str | None, expected: str, pattern: str = r"[^\0]+") -> Any:
    return _define_setting(
        default, expected, lambda value: type(value) is str and re.fullmatch(pattern, value)
    )


def _define_choice(default: str | None, choices: tuple[str, ...]) -> Any:
    return _define_string(default, f"one of {', '.join(choices)}", "|".join(choices))


def _define_string_list(*default: str) -> Any:
    def is_valid(value: Any) -> bool:
        return type(value) is tuple and all(type(item) is str and item for item in value)

    return _define_setting(default, 'a list of strings, such as ["one", "two"]', is_valid)


def _define_boolean(default: bool) -> Any:
    return _define_setting(default, "true or false, without quotes", lambda value: type(value) is bool)


def _define_integer(default: int | None, minimum: int, maximum: int = 10**9) -> Any:
    expected = f"a whole number from {minimum} to {maximum}"
    return _define_setting(
        default, expected, lambda value: type(value) is int and minimum <= value <= maximum
    )


def _define_float(default: float | None, low: float, high: float) -> Any:
    expected = f"a number above {low} and below {high}"
    return _define_setting(
        default, expected, lambda value: type(value) in (int, float) and low < value < high
    )


@dataclass(frozen=True)
class Settings:
    """Every setting, under its name in the file. docs/configuration.md says what each does."""

    db: str = _define_string("/var/lib/milter-nb", "a directory")

    listen: str = _define_string(
        "unix:/var/spool/postfix/milter-nb/milter.sock",
        "unix:PATH or inet:HOST:PORT",
        r"unix:[^\0]+|inet:[^\0]+:\d{1,5}",
    )
    socket_group: str | None = _define_string(None, "the name of a group")
    workers: int = _define_integer(2, 1, 256)
    header_prefix: str = _define_string(
        "X-Spam-", 'a name ending in a hyphen, such as "X-NB-"', r"[A-Za-z][-A-Za-z0-9_]{0,24}-"
    )
    tag_authenticated: bool = _define_boolean(False)
    hold_outgoing: bool = _define_boolean(False)
    metrics_listen: str | None = _define_string(None, "HOST:PORT", r"[^\0]+:\d{1,5}")

    dkim: bool = _define_boolean(True)
    nameservers: tuple[str, ...] = _define_string_list()
    trusted_authserv_ids: tuple[str, ...] = _define_string_list()
    enforce_dmarc: bool = _define_boolean(True)
    protected_names: tuple[str, ...] = _define_string_list()
    protected_domains: tuple[str, ...] = _define_string_list()
    blocked_extensions: tuple[str, ...] = _define_string_list(*_WINDOWS_EXTENSIONS.split())

    spam_threshold: float = _define_float(0.99, 0, 1)
    unsure_threshold: float | None = _define_float(None, 0, 1)
    min_lessons: int | None = _define_integer(None, 1)
    allow: tuple[str, ...] = _define_string_list()
    block: tuple[str, ...] = _define_string_list()

    model: str | None = _define_choice(None, MODELS)
    prior: float | None = _define_float(None, 0, 1)
    smoothing: float = _define_float(0.5, 0, 1000)
    max_terms: int = _define_integer(0, 0)
    phrases: tuple[str, ...] = _define_string_list()
    max_lessons: int = _define_integer(50_000, 2)
    lesson_days: int = _define_integer(365, 1)

    spam: tuple[str, ...] = _define_string_list()
    ham: tuple[str, ...] = _define_string_list()
    imap_password_file: str | None = _define_string(None, "a file")
    imap_ca_file: str | None = _define_string(None, "a file")

    scan_inbox: tuple[str, ...] = _define_string_list()
    scan_junk: tuple[str, ...] = _define_string_list()
    scan_sent: tuple[str, ...] = _define_string_list()
    scan_skip_users: tuple[str, ...] = _define_string_list()
    scan_ham_days: int = _define_integer(3, 0)
    owner_domain: str | None = _define_string(None, "a domain, such as example.org", r"[^@\s]+")
    owner_map: str | None = _define_string(None, "a file")
    address_file: str | None = _define_string(None, "a file")
    junk_folder: str | None = _define_string(None, 'the name of a folder, such as "Spam"', r"[^\0-\x1f]+")
    report_mailbox: str | None = _define_string(None, "a Maildir, an mbox or an IMAP URL")
    spool: str = _define_string("/var/spool/milter-nb", "a directory")
    spool_trusted_users: tuple[str, ...] = _define_string_list("vmail")

    redis_url: str | None = _define_string(
        None, "a redis://, rediss:// or unix:// URL", r"(rediss?|unix)://.+"
    )
    redis_role: str = _define_choice("member", REDIS_ROLES)
    redis_publish_seconds: int = _define_integer(60, 1)

    @property
    def is_member(self) -> bool:
        """Whether this host receives its model file from another host."""
        return bool(self.redis_url) and self.redis_role == "member"

    @property
    def live_directory(self) -> Path:
        """The only directory that the milter writes to: correspondents and daily counts."""
        return Path(self.db, "live")

    def count_missing_examples(self, model: str, spam: int = 0, ham: int = 0) -> tuple[int, int]:
        """Return how many more spam and ham examples `model` needs before it flags mail."""
        minimum = (self.min_lessons,) * 2 if self.min_lessons else _MIN_EXAMPLES[model]
        return max(minimum[0] - spam, 0), max(minimum[1] - ham, 0)

    @property
    def header_names(self) -> list[str]:
        return [self.header_prefix + name for name in ("Probability", "Score", "Flag", "Status")]


def load_settings(file: str | None = None, **options: Any) -> Settings:
    """Read `file`, or the default file if there is one. Options that are not None take precedence."""
    path = Path(file) if file else DEFAULT_FILE
    from_file = _validate_settings(_read_toml(path), f"{path}: ") if file or path.exists() else {}
    try:
        overrides = _validate_settings(
            {name: value for name, value in options.items() if value is not None}, "--"
        )
    except ConfigError as error:
        raise OptionError(error) from error
    if os.path.exists(address_file := path.parent / ADDRESS_FILE.name):
        from_file.setdefault("address_file", str(address_file))
    settings = Settings(**from_file | overrides)
    if settings.unsure_threshold is not None and settings.unsure_threshold > settings.spam_threshold:
        raise ConfigError(f"{path}: unsure_threshold is above spam_threshold. Lower it, or leave it out.")
    for authserv_id in settings.trusted_authserv_ids:
        if not re.fullmatch(r"\S+" + re.escape(QUEUE_ID), authserv_id):
            host = authserv_id.strip().partition("/")[0] or "mx.example.org"
            raise ConfigError(
                f"{path}: the trusted_authserv_ids entry {authserv_id!r} is not of the form HOST{QUEUE_ID}. "
                "Without the queue id, a sender can forge the results. Set `AuthservIDWithJobID yes` in "
                f'opendkim.conf and opendmarc.conf, restart both, and write "{host}{QUEUE_ID}".'
            )
    return settings


def read_text(path: Path) -> str:
    """Read the user-edited file `path` as UTF-8, with an optional byte-order mark and any line endings."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}. Check the path and its mode.") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f'{path} is not valid TOML: {error}. Write settings as name = "value".') from error


def _validate_settings(values: dict[str, Any], error_prefix: str) -> dict[str, Any]:
    """Validate `values` and convert lists to tuples. Error messages start with `error_prefix`."""
    known = {setting.name: setting for setting in fields(Settings)}
    validated = {}
    for name, value in values.items():
        if name not in known:
            if isinstance(value, dict):
                raise ConfigError(f"{error_prefix}the file has no sections. Remove the line [{name}].")
            nearest = get_close_matches(name.lower(), known, n=1, cutoff=0)[0]
            raise ConfigError(f"{error_prefix}there is no setting {name!r}. Did you mean {nearest!r}?")
        if isinstance(known[name].default, tuple) and isinstance(value, list | str):
            value = (value,) if isinstance(value, str) else tuple(value)
        if not known[name].metadata["is_valid"](value):
            display_name = name.replace("_", "-") if error_prefix == "--" else name
            actual = "" if name == "redis_url" else f", not {value!r}"  # The URL may hold a password.
            raise ConfigError(
                f"{error_prefix}{display_name} must be {known[name].metadata['expected']}{actual}."
            )
        validated[name] = value
    return validated
