"""Says whether a site flags mail yet, and which connection evidence the base model can use there.

`status` and `doctor` both print the result. It imports neither NumPy nor Numba.
"""

from collections.abc import Iterator
from typing import NamedTuple

from milter_nb.config import DEFAULT_MODEL, Settings
from milter_nb.doctor.findings import Finding, make_ok, make_warning
from milter_nb.stats.clients import CLIENTS_FILE, MIN_DELIVERIES, MIN_NETWORKS, Route, read_route
from milter_nb.stats.daily import read_totals
from milter_nb.store.model_file import ModelSummary

_MAX_UNSCORED_COUNT = 5 * MIN_DELIVERIES  # After this much mail, waiting will not make the route known.
_TLS_REMEDY = (
    "Give Postfix a certificate, then `postconf -e smtpd_tls_security_level=may` and `postfix reload`."
)
_NAME_REMEDY = "`postconf -e smtpd_peername_lookup=yes` and `postfix reload`, and check that smtpd has DNS."
_GATEWAY_REMEDY = "Run the milter on the host that accepts mail from the Internet, or rely on lessons."


class Readiness(NamedTuple):
    """`flagging` is "site_model", "base_model", "nothing", or None if `live/clients` is unreadable."""

    flagging: str | None
    description: str  # Empty for "site_model".
    is_blocked: bool  # Nothing is flagged, and further deliveries will not change that.
    route: Route
    # Whether the evidence is usable. None until the route is known.
    uses_tls: bool | None
    uses_client_names: bool | None
    has_gateway: bool
    findings: list[Finding]  # About the evidence. Empty for the naive Bayes models.


def assess_readiness(settings: Settings, summary: ModelSummary | None) -> Readiness:
    """Apply the conditions of `scoring.scorer` to the site as a whole. `summary` is None without a model."""
    model = summary.model if summary else settings.model or DEFAULT_MODEL
    counts, parameters = ((summary.spam, summary.ham), summary.parameters) if summary else ((0, 0), {})
    spam_needed, ham_needed = settings.count_missing_examples(model, *counts)
    route = read_route(settings)
    is_known = route.is_known or parameters.get("connection_count", 0) >= MIN_DELIVERIES
    has_gateway = route.delivery_count >= MIN_DELIVERIES and 2 * route.forwarded_count > route.delivery_count
    unusable = parameters.get("unusable_evidence", ())
    uses_tls = route.has_tls and "connection without TLS" not in unusable
    uses_names = route.has_names and "client has no verified name" not in unusable

    needed = f"{spam_needed} more spam and {ham_needed} more ham"
    has_rules = settings.block or (summary and summary.users)
    nothing = "Nothing is flagged yet" + (", except by sender rules" if has_rules else "")
    own_model = f"The site's own model needs {needed}."
    flagging: str | None = "nothing"
    is_blocked = False
    if not (spam_needed or ham_needed):
        flagging, text = "site_model", ""
    elif model != "fused" or settings.min_lessons:
        is_blocked, text = True, f"{nothing}: the model needs {needed}."
    elif route.read_error and not is_known:
        flagging, text = None, f"Whether the base model flags mail cannot be determined. {own_model}"
    elif is_known and (route.has_tls or route.has_names):
        flagging, text = "base_model", f"The base model flags spam from public clients. {own_model}"
    elif is_known:
        is_blocked, text = True, f"{nothing}: the base model needs TLS or client names. {own_model}"
    else:
        is_blocked = has_gateway or read_totals(settings)["untrained"] >= _MAX_UNSCORED_COUNT
        cause = (
            f" Mail comes by a gateway or fetchmail, or the milter cannot write in {settings.live_directory}."
            if is_blocked and not has_gateway
            else ""
        )
        text = (
            f"{nothing}: the base model starts after {MIN_DELIVERIES} deliveries from {MIN_NETWORKS} public "
            f"networks, and has seen {route.delivery_count} from {route.network_count}.{cause} {own_model}"
        )
    tls, names = (uses_tls, uses_names) if is_known and model == "fused" else (None, None)
    readiness = Readiness(flagging, text, is_blocked, route, tls, names, has_gateway, [])
    return readiness._replace(findings=[*_check_evidence(settings, readiness)] if model == "fused" else [])


def _check_evidence(settings: Settings, readiness: Readiness) -> Iterator[Finding]:
    route = readiness.route
    if route.read_error:
        yield make_warning(
            f"{settings.live_directory / CLIENTS_FILE} cannot be read: {route.read_error}.",
            "Repeat the command as root. If that fails too, remove the file.",
        )
        return
    if readiness.has_gateway:
        yield make_warning(
            "Most mail comes through a gateway or forwarder, which hides the sender's connection. "
            "The base model does not score that mail alone.",
            _GATEWAY_REMEDY,
        )
        return
    for name, is_usable, is_present, remedy in (
        ("TLS", readiness.uses_tls, route.has_tls, _TLS_REMEDY),
        ("verified client names", readiness.uses_client_names, route.has_names, _NAME_REMEDY),
    ):
        if is_usable:
            yield make_ok(f"The base model uses {name} as evidence.")
        elif not is_present:
            yield make_warning(f"The base model cannot use {name}, which recent mail came without.", remedy)
        elif is_usable is not None:  # No Postfix setting changes the ham that is already learned.
            yield make_ok(f"The base model does not use {name}, which much of the learned ham came without.")
