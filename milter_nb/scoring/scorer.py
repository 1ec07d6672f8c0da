"""Scores raw mail with the newest model, and applies the sender rules that override it."""

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from milter_nb.config import Settings
from milter_nb.features.extractor import Feature
from milter_nb.file_version import get_file_version
from milter_nb.message.connection import remove_annotations
from milter_nb.message.reader import GTUBE, Message, Reader
from milter_nb.owners import Recipient
from milter_nb.probability import logit
from milter_nb.scoring.clients import NAME_ANNOTATIONS, TLS_ANNOTATIONS, ClientHistory
from milter_nb.scoring.model_scorer import ModelScorer
from milter_nb.scoring.verdict import Cause, Explanation, Verdict
from milter_nb.senders.correspondents import CorrespondentStore
from milter_nb.senders.policy import PolicyRules
from milter_nb.senders.recipients import find_recipients, list_stored_recipients
from milter_nb.senders.rules import Decision, SenderRules
from milter_nb.senders.sender import parse_incoming_sender, parse_stored_sender
from milter_nb.stats.clients import CLIENTS_FILE
from milter_nb.store.model_file import MODEL_FILE

_GTUBE_SCORE = 100.0
_RETRY_SECONDS = 5  # Each retry of a corrupt model file reads all of it.


class Scorer:
    """Scores mail with the newest valid model file. It writes nothing, and is not thread-safe.

    `warn` receives a message when a sender database or `live/clients` is unusable. Pass `correspondents` to
    share its connection with a CorrespondentRecorder. The milter records deliveries in `clients`.
    Raises ConfigError if `allow`, `block`, `protected_names` or `protected_domains` is invalid.
    """

    def __init__(
        self,
        settings: Settings,
        warn: Callable[[str], object] = lambda _: None,
        correspondents: CorrespondentStore | None = None,
    ) -> None:
        self._settings = settings
        self._path = os.path.join(settings.db, MODEL_FILE)
        self.reader = Reader()
        self._rules = SenderRules(
            settings, correspondents or CorrespondentStore(settings, is_scoring=True), warn
        )
        self._policy = PolicyRules(settings, self._rules.reputation)
        self.clients = ClientHistory(settings)
        self._warn, self._last_read_error = warn, ""
        self._model: ModelScorer | None = None
        self._base_only_model = ModelScorer(None, settings)
        self._last_file_state: object = None
        self._retry_at: float | None = None  # Set while the newest model file has failed to load.
        self._mapped_inode: int | None = 0
        self._has_model_file = False

    @property
    def model_name(self) -> str:
        return (self._model or self._base_only_model).name

    def refresh(self) -> bool:
        """Reload the model and reputation files if they changed, and return whether a model is loaded.

        An unusable model file raises StoreError once, and the last valid model stays in use. Loading is
        retried, because the error may be transient.
        """
        self._rules.refresh()
        try:
            version = get_file_version(self._path)
            inode: int | None = version[0]
            file_state: object = version
        except FileNotFoundError:
            return self._model is not None
        except OSError as error:
            file_state, inode = error.errno, None
        is_new = file_state != self._last_file_state
        if not is_new and (self._retry_at is None or time.monotonic() < self._retry_at):
            return self._model is not None
        if self._model and inode == self._mapped_inode:
            self._model.close()  # The mapped file was modified in place.
            self._model = None
        self._last_file_state, self._has_model_file = file_state, True
        try:
            model = ModelScorer(Path(self._path), self._settings)
        except Exception as error:
            # An error with a cause comes from the operating system: retry at the next message.
            self._retry_at = 0 if error.__cause__ else time.monotonic() + _RETRY_SECONDS
            if is_new:
                raise
            return self._model is not None
        if self._model:
            self._model.close()
        self._model, self._mapped_inode, self._retry_at = model, inode, None
        return True

    def score(self, raw: bytes, owner: str = "") -> Verdict:
        """Score the stored message `raw`, as the milter would if `owner` were its only recipient."""
        message = self.reader.read_stored(raw)
        recipients = find_recipients(message, owner, self._settings)
        return self._build_verdict(message, self._apply_stored_rules(message, recipients, owner))

    def score_incoming(self, message: Message, recipients: Sequence[Recipient]) -> Verdict:
        """Score a parsed `message` in the milter, for its envelope `recipients`."""
        decision = self._rules.apply_rules(message, parse_incoming_sender, recipients)
        return self._build_verdict(
            message, decision or self._policy.apply_rules(message, parse_incoming_sender, recipients)
        )

    def explain(self, raw: bytes, owner: str = "") -> Explanation:
        """Score `raw` as `score` does, and return the terms of the score too."""
        message = self.reader.read_stored(raw)
        recipients = find_recipients(message, owner, self._settings)
        decision = self._apply_stored_rules(message, recipients, owner)
        verdict = self._build_verdict(message, decision)
        model = self._get_model()
        excerpt = self._mask_connection(message, model) if model else b""
        bias, weights = model.compute_feature_weights(excerpt) if model else (0.0, {})
        causes = model.compute_causes(excerpt) if model else []
        if verdict.score is not None and verdict.reason:
            description = (
                decision.description if decision and verdict.reason != "gtube" else "the GTUBE test string"
            )
            weight = verdict.score - bias - sum(weights.values())
            weights[Feature(verdict.reason, description)] = weight
            causes.insert(0, Cause(verdict.reason, description, weight))
        remarks = self._rules.explain_rules(message, parse_stored_sender(message), recipients)
        remarks += self._policy.explain_rules(message, decision)
        return Explanation(verdict, bias, dict(weights), causes, remarks)

    def _apply_stored_rules(
        self, message: Message, recipients: Sequence[Recipient], owner: str
    ) -> Decision | None:
        decision = self._rules.apply_rules(message, parse_stored_sender, recipients)
        return decision or self._policy.apply_rules(
            message, parse_stored_sender, list_stored_recipients(message, owner, self._settings)
        )

    def score_with_model(self, message: Message) -> Verdict:
        """Return the verdict for `message` without the sender rules."""
        if message.excerpt.find(GTUBE) >= 0:  # Faster than `in`, which first tries an integer conversion.
            return Verdict("spam", _GTUBE_SCORE, "gtube")
        if (model := self._get_model()) is None:
            return Verdict("unscored", reason="table")
        return model.score(self._mask_connection(message, model), limit=message.limit)

    def _get_model(self) -> ModelScorer | None:
        """Return None if the site has a model file and it is unusable."""
        return self._model or (None if self._has_model_file else self._base_only_model)

    def _mask_connection(self, message: Message, model: ModelScorer) -> bytes:
        """Return the excerpt of `message`, without connection evidence that means nothing at this site."""
        if not (hop := message.connection):
            return message.excerpt
        route = self.clients.get_route()
        if route.read_error and route.read_error != self._last_read_error:
            path = self._settings.live_directory / CLIENTS_FILE
            self._warn(f"cannot read {path}: {route.read_error}. Connection evidence may be misjudged.")
        self._last_read_error = route.read_error
        if not (route.is_known or model.knows_route) or self.clients.is_forwarder(hop):
            return remove_annotations(message.excerpt, TLS_ANNOTATIONS + NAME_ANNOTATIONS)
        # The learned ham may have arrived at another server, so it does not prove that this one has either.
        masked = TLS_ANNOTATIONS * (route.is_tls_absent or not route.has_tls)
        masked += NAME_ANNOTATIONS * (route.are_names_absent or not route.has_names)
        return remove_annotations(message.excerpt, masked) if masked else message.excerpt

    def _build_verdict(self, message: Message, decision: Decision | None) -> Verdict:
        """Apply `decision` to the model's verdict.

        The score changes only if it contradicts `decision`, so that filters that read the score agree.
        """
        verdict = self.score_with_model(message)
        if decision is None or verdict.reason == "gtube":
            return verdict
        name, score = "spam" if decision.is_spam else "ham", verdict.score
        if score is None or verdict.name != name:
            if decision.is_spam:
                score = max(logit(self._settings.spam_threshold) + 1, score or 0)
            else:
                score = (self._model or self._base_only_model).unsure_log_odds - 1
        return Verdict(name, score, decision.reason, message.limit)
