import pytest

from milter_nb.config import MODELS, Settings
from milter_nb.errors import SourceError
from milter_nb.evaluation.corpus import LabeledMessage
from milter_nb.evaluation.splits import make_schedule
from milter_nb.training.fitting import Example


def build_messages(labels, undated=0):
    """`labels` has an s or an h for each message, oldest first."""
    return [
        LabeledMessage(
            Example(
                0 if index < undated else index + 1,
                b"%016d" % (index * 7919 % 10007) + bytes(8),
                label == "s",
                1,
                b"",
            )
        )
        for index, label in enumerate(labels)
    ]


@pytest.mark.parametrize("pairs", [500, 5000])
def test_later_mail_is_scored_once_from_earlier_mail_at_linear_cost(pairs):
    rounds, min_counts, _ = make_schedule(build_messages("sh" * pairs), None, MODELS, Settings())
    assert min_counts == (150, 150)
    assert [index for split in rounds for index in split.test_indices] == [*range(300, 2 * pairs)]
    assert all(sorted(split.train_indices) == [*range(split.test_indices[0])] for split in rounds)
    assert sum(len(split.train_indices) for split in rounds) < 12 * 2 * pairs


@pytest.mark.parametrize(("labels", "expected"), [("shhhhh", (20, 95)), ("sh", (50, 50))])
def test_fused_alone_starts_at_20_spam_and_50_ham(labels, expected):
    assert (
        make_schedule(build_messages(labels * 200), None, ["fused"], Settings()).min_class_counts == expected
    )


def test_folds_are_stratified_and_never_learn_what_they_score():
    mail = build_messages("s" * 20 + "h" * 100, undated=120)
    rounds, min_counts, undated = make_schedule(mail, 4, MODELS, Settings())
    assert (min_counts, undated) == ((15, 75), 0)
    assert sorted(index for split in rounds for index in split.test_indices) == [*range(120)]
    for train_indices, test_indices in rounds:
        assert (sum(mail[index].example.is_spam for index in test_indices), len(test_indices)) == (5, 30)
        assert sorted([*train_indices, *test_indices]) == [*range(120)]


def test_a_full_store_keeps_the_newest_of_each_class():
    mail = build_messages("shhhh" * 200)
    train_indices, test_indices = make_schedule(
        mail, None, MODELS, Settings(max_lessons=100, min_lessons=20)
    ).rounds[-1]
    earlier = [
        [index for index in range(test_indices[0]) if mail[index].example.is_spam == label]
        for label in (True, False)
    ]
    assert sorted(train_indices) == sorted(earlier[0][-50:] + earlier[1][-50:])


def test_a_few_undated_messages_are_left_out():
    rounds, min_counts, undated = make_schedule(
        build_messages("sh" * 30, undated=4), None, MODELS, Settings()
    )
    assert (min_counts, undated, min(rounds[0].train_indices)) == ((20, 19), 4, 4)


@pytest.mark.parametrize(
    ("mail", "folds", "expected_error"),
    [
        ([], None, "at least 10 of each"),
        (build_messages("sh" * 9 + "h" * 500), None, "at least 10 of each"),
        (build_messages("sh" * 15), 20, "at least 20 of each"),
        (build_messages("sh" * 50, undated=60), None, "60 of 100 messages have no date.*--folds"),
        (build_messages("h" * 50 + "s" * 50), None, "different periods.*--folds"),
    ],
)
def test_insufficient_mail_is_rejected_with_a_remedy(mail, folds, expected_error):
    with pytest.raises(SourceError, match=expected_error):
        make_schedule(mail, folds, MODELS, Settings())
