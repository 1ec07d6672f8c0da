"""Checks an installation from the settings to the delivered mail. It changes nothing."""

from collections.abc import Iterator
from typing import Any

from milter_nb.config import load_settings
from milter_nb.doctor.findings import Finding, make_error
from milter_nb.errors import MilterNbError
lazy from milter_nb.doctor.dovecot import check_dovecot
lazy from milter_nb.doctor.postfix import check_postfix


def run_checks(
    config: str | None, overrides: dict[str, Any], postfix_config: str | None, dovecot_config: str | None
) -> Iterator[Finding]:
    """Yield the findings of every check. An exception in one check becomes a finding.

    `config` and `overrides` are passed to `load_settings`. `postfix_config` and `dovecot_config` replace the
    default locations of those servers' configurations.
    """
    # Not at module level: they load Numba, and `status` imports this package.
    from milter_nb.doctor import addresses, delivered, kernels, live, local, services

    try:
        settings = load_settings(config, **overrides)
    except MilterNbError as error:
        yield make_error(str(error))
        return
    reported_errors = set()  # Several checks may fail for one cause.
    for check in (
        local.check_settings(settings, config),
        kernels.check_kernel_cache(),
        local.check_database(settings),
        local.check_training(settings),
        local.check_spool(settings),
        services.check_files(settings, dovecot_config),
        services.check_schedule(settings),
        services.check_sandbox(settings),
        services.check_resolver(settings),
        live.check_milter(settings),
        live.check_correspondents(settings),
        live.check_recent_errors(settings),
        check_postfix(settings, postfix_config),
        check_dovecot(settings, dovecot_config),
        addresses.check_address_file(settings, postfix_config, dovecot_config),
        addresses.check_users(settings),
        delivered.check_mailboxes(settings),
    ):
        try:
            yield from check
        except MilterNbError as error:
            if str(error) not in reported_errors:
                yield make_error(str(error))
            reported_errors.add(str(error))
        except OSError as error:
            remedy = "Run doctor as root." if isinstance(error, PermissionError) else "Check that path."
            yield make_error(f"cannot examine {error.filename}: {error.strerror}.", remedy)
