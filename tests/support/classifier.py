"""The trainer and the scorer, in process."""

from dataclasses import replace
from pathlib import Path

from milter_nb.config import Settings
from milter_nb.dataset.label_rules import Action, LabelRequest
from milter_nb.dataset.parsing import parse_mail
from milter_nb.dataset.writer import ExampleWriter, WriteRequest
from milter_nb.scoring.scorer import Scorer
from milter_nb.store.examples import open_store
from milter_nb.store.keys import compute_owner_id
from milter_nb.store.records import LabelPriority, LabelSource
from milter_nb.training.publishing import update_model_file


class InProcessClassifier:
    def __init__(self, directory, **settings):
        self.settings = replace(Settings(db=str(directory), min_lessons=1), **settings)
        self._scorer = Scorer(self.settings)

    def train(self, spam=(), ham=(), forget=(), user="", rank=LabelPriority.BATCH, publish=True):
        with open_store(Path(self.settings.db)) as lessons:
            trainer = ExampleWriter(lessons, self.settings, observer=None)
            for action, messages in (
                (Action.LEARN_SPAM, spam),
                (Action.LEARN_HAM, ham),
                (Action.FORGET, forget),
            ):
                intent = LabelRequest(
                    action,
                    compute_owner_id(user),
                    rank,
                    label_source=(LabelSource.SCAN, LabelSource.FOLDER, LabelSource.SINGLE_FILE)[rank],
                )
                trainer.write_requests(
                    [
                        WriteRequest("", parse_mail(_to_bytes(raw), is_owned=bool(user)), intent)
                        for raw in messages
                    ],
                    in_sequence=True,
                )
            if publish:
                update_model_file(lessons, self.settings)
        return self

    def get_examples(self):
        with open_store(Path(self.settings.db)) as lessons, lessons.begin_transaction():
            return dict(lessons.list_examples())

    def explain(self, raw, user=""):
        self._scorer.refresh()
        return self._scorer.explain(_to_bytes(raw), user)

    def get_verdict(self, raw, user=""):
        self._scorer.refresh()
        return self._scorer.score(_to_bytes(raw), user)

    def get_score(self, raw, user=""):
        return self.get_verdict(raw, user).score


def _to_bytes(message):
    return message.encode() if isinstance(message, str) else message
