"""Determines from the Received fields of stored mail whether one of the site's users sent it."""

import re
from itertools import islice

from milter_nb.message.header_fields import split_fields
from milter_nb.message.limits import MAX_HEADER_FIELDS
from milter_nb.message.status_header import parse_status
from milter_nb.message.trace_headers import Trace

# What smtpd writes under smtpd_hide_client_session. For bounces and alias forwarding, which any sender can
# cause, Postfix breaks the line before `id`. For sendmail(1), it adds `, from userid N` to the comment.
_HIDDEN_SESSION = re.compile(rb" by \S+ \([^(),\n]+\) id \w+;?\r?\n")


def find_submitter(raw: bytes, trace: Trace) -> str | None:
    """Return the user who sent `raw` after logging in: the login name, or else the envelope sender."""
    if not (trace.trusted_hop and (trace.trusted_hop.is_authenticated or _is_hidden_submission(raw, trace))):
        return None
    user = trace.trusted_hop.login or _get_envelope_sender(trace)
    return user if user and user.isprintable() else None


def is_from_site_user(raw: bytes, trace: Trace) -> bool:
    """Like `find_submitter`, but also true for local webmail and Sent copies, so it authorizes nothing."""
    if trace.return_path is not None and not _get_envelope_sender(trace):  # A bounce.
        return False
    return all(hop.is_local or hop.is_authenticated for hop in trace.hops) or _is_hidden_submission(
        raw, trace
    )


def _get_envelope_sender(trace: Trace) -> str:
    return (trace.return_path or b"").decode(errors="replace").strip("<> \t\r\n")


def _is_hidden_submission(raw: bytes, trace: Trace) -> bool:
    """Whether our own hop hides the client's session, which Postfix allows only on submission ports.

    It writes the same field for a client that has not logged in. The milter adds a status to such mail, so a
    status exposes a site that hides sessions on port 25 too.
    """
    fields = [*islice(split_fields(raw), MAX_HEADER_FIELDS)]
    return (
        len(trace.hops) == 1
        and any(field.end == trace.end and _HIDDEN_SESSION.match(field.value) for field in fields)
        and not any(field.name.lower().endswith(b"-status") and parse_status(field.value) for field in fields)
    )
