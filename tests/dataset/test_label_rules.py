import pytest

from milter_nb.dataset.label_rules import Action, LabelRequest
from milter_nb.store.records import LabelPriority, LabelSource, TrainingExample

LABEL_KINDS = {
    "scan": (LabelPriority.INFERRED, LabelSource.SCAN),
    "bulk move": (LabelPriority.INFERRED, LabelSource.MOVE),
    "folder": (LabelPriority.BATCH, LabelSource.FOLDER),
    "move": (LabelPriority.EXPLICIT, LabelSource.MOVE),
    "single file": (LabelPriority.EXPLICIT, LabelSource.SINGLE_FILE),
}


@pytest.mark.parametrize(
    ("kind", "is_nightly", "expected_overriding", "expected_low_priority"),
    [
        ("scan", False, {"bulk move", "folder", "move", "single file"}, True),
        ("folder", True, {"move", "single file"}, True),
        ("single file", True, set(), True),
        *((kind, False, set(), False) for kind in ("bulk move", "folder", "move", "single file")),
    ],
)
def test_only_automatic_requests_yield_to_stored_labels(
    kind, is_nightly, expected_overriding, expected_low_priority
):
    priority, source = LABEL_KINDS[kind]
    request = LabelRequest(Action.LEARN_SPAM, b"owner-id", priority, is_nightly, source)
    overriding = {
        name
        for name, (stored_priority, stored_source) in LABEL_KINDS.items()
        if request.is_overridden_by(TrainingExample(False, stored_priority, 0, 0, 1, stored_source, 0))
    }
    assert (overriding, request.is_low_priority) == (expected_overriding, expected_low_priority)
