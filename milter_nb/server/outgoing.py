"""Handles the mail of SASL users: scores it, counts it and records its recipients."""

from collections.abc import Callable
from typing import NamedTuple

from milter_nb.config import Settings
from milter_nb.message.reader import Message
from milter_nb.milter.session import IncomingMessage
from milter_nb.scoring.scorer import Scorer
from milter_nb.scoring.verdict import Verdict
from milter_nb.senders.recorder import CorrespondentRecorder
from milter_nb.server.hijack_detector import HijackDetector
from milter_nb.server.shared_counters import WorkerCounters

_HOLD_REASON = b"milter-nb: this login is sending spam in bulk"


class OutgoingResult(NamedTuple):
    verdict: Verdict
    hold_reason: bytes = b""  # If set, Postfix puts the message into its hold queue.


class OutgoingMailHandler:
    """`get_owner` maps a login or an address to its owner name."""

    def __init__(
        self,
        settings: Settings,
        scorer: Scorer,
        recorder: CorrespondentRecorder,
        get_owner: Callable[[bytes], str],
    ) -> None:
        self._settings, self._scorer, self._recorder, self._get_owner = settings, scorer, recorder, get_owner
        self._hijack_detector = HijackDetector(settings)

    def process_message(
        self, message: IncomingMessage, parsed: Message, counters: WorkerCounters
    ) -> OutgoingResult:
        """Score `parsed` with the model alone. Unless the login of `message` is hijacked, record its
        recipients.
        """
        verdict = self._scorer.score_with_model(parsed)
        counters.count_outgoing(message.login.decode(errors="replace"), verdict.name == "spam")
        login = self._get_owner(message.login)
        if self._hijack_detector.check_message(login, message, parsed, verdict, self._scorer.model_name):
            return OutgoingResult(verdict, _HOLD_REASON if self._settings.hold_outgoing else b"")
        if message.sender:  # A bounce has no envelope sender.
            envelope_sender = self._get_owner(message.sender)
            self._recorder.record_outgoing(parsed, login, message.recipients, envelope_sender)
        return OutgoingResult(verdict)
