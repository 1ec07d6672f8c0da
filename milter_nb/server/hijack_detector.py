"""Detects SASL logins that send spam in bulk, and logs each detection once."""

import time

from milter_nb.config import Settings
from milter_nb.message.excerpt import split_sections
from milter_nb.message.reader import Message
from milter_nb.milter.session import IncomingMessage
from milter_nb.scoring.verdict import Verdict
from milter_nb.senders.throttling import throttle_warnings
from milter_nb.server.log import log
from milter_nb.stats.bursts import SentSpam, update_burst
from milter_nb.stats.text_sketch import compute_sketch

# Real newsletters reached 10.3 at a site that had learned similar ones as spam. The median of spam was 13.
_CERTAIN_SCORE = 11.0


class HijackDetector:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._warn = throttle_warnings(lambda text: log(f"warning: {text}"))

    def check_message(
        self, owner: str, message: IncomingMessage, parsed: Message, verdict: Verdict, model: str
    ) -> bool:
        """Count `message` for `owner`, and return whether its login is hijacked. False on an I/O error.

        `model` names the model that gave `verdict`. The naive Bayes models give extreme scores to ham too.
        """
        login, now, spam = message.login.decode(errors="replace"), time.time(), None
        if verdict.name == "spam":
            sections = split_sections(parsed.excerpt)
            spam = SentSpam(
                message.recipients,
                compute_sketch(b"%b %b" % (sections.subject, sections.text)),
                verdict.reason == "gtube" or (model == "fused" and (verdict.score or 0) >= _CERTAIN_SCORE),
                bool(parsed.header.get_first_value(b"list-unsubscribe")),
            )
        try:
            burst = update_burst(self._settings, owner, login, spam, now)
        except OSError as error:
            self._warn(f"hijacked logins are not detected: {error}. Run `milter-nb doctor`.")
            return False
        if burst.detected_at == now:
            action = "goes to the hold queue" if self._settings.hold_outgoing else "is still delivered"
            log(
                f"warning: the login {login} is sending spam in bulk, and is probably hijacked: "
                f"{burst.spam_count} messages to {burst.delivery_count} recipients. Its mail {action}. "
                "Change its password, and run `milter-nb doctor`."
            )
        return bool(burst.detected_at)
