"""Finds examples that the shared model must leave out: label errors, and those of unreliable users."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from milter_nb.models.fused import FeatureMatrix, Fitter, compute_margins
from milter_nb.models.hyperparameters import Hyperparameters
from milter_nb.models.inference import Floats, Indices, Labels

SHARED_OWNER = 0  # The owner of the site's own examples.
# Policy, not tuning: how much evidence it takes to overrule a person.
_USER_GROUP_COUNT = 3
_MIN_CLASS_SIZE_OF_ONE_OWNER, _MIN_CLASS_SIZE_OF_SEVERAL = 100, 20
_MIN_DISPUTED_COUNT = 10
_MAX_DISPUTED_CORRECTIONS = 50
_MIN_USER_QUOTA = 1000
_MIN_NOISE_COUNT = 4

ExclusionReasons = NDArray[np.int8]


class ExclusionReason(IntEnum):
    NONE = 0
    LOOKS_LIKE_SPAM = 1
    LOOKS_LIKE_HAM = 2
    UNRELIABLE_USER = 3
    OVER_QUOTA = 4
    HAM_FOR_ANOTHER_OWNER = 5


class ExampleMetadata(NamedTuple):
    """Each array has an entry per example."""

    is_spam: Labels
    is_explicit: Labels  # A person singled the message out.
    owners: Indices
    content_hashes: Indices  # The same for every copy of a message.
    sender_hashes: Indices  # By domain.
    address_hashes: Indices

    def select_rows(self, rows: Indices | Labels) -> ExampleMetadata:
        return ExampleMetadata._make(column[rows] for column in self)


class UnreliableUser(NamedTuple):
    """An `owner` whose examples with the label `is_spam` the other users contradict."""

    owner: int
    is_spam: bool
    includes_explicit: bool  # Even their explicit corrections are disputed too often.


def count_minority_class(is_spam: Labels) -> int:
    return int(np.bincount(is_spam, minlength=2).min())


def exclude_by_policy(metadata: ExampleMetadata, is_inferred: Labels) -> ExclusionReasons:
    """Return the exclusions that need no model. `is_inferred` marks labels from a scan or a bulk move."""
    is_spam, is_explicit, owners, content_hashes, *_ = metadata
    reasons = np.zeros(len(is_spam), np.int8)
    is_also_ham = np.isin(content_hashes, content_hashes[~is_spam & ~is_inferred])
    reasons[is_spam & is_also_ham] = ExclusionReason.HAM_FOR_ANOTHER_OWNER
    owner_ids, counts = np.unique(owners, return_counts=True)
    is_other = owners != (largest_owner := owner_ids[counts.argmax()])
    if (
        largest_owner != SHARED_OWNER
        and count_minority_class(is_spam[is_other]) >= _MIN_CLASS_SIZE_OF_ONE_OWNER
    ):
        quota = max(int(is_other.sum()), _MIN_USER_QUOTA)
        reasons[np.flatnonzero(~is_other & ~is_explicit)[:-quota]] = ExclusionReason.OVER_QUOTA
    return (
        reasons if count_minority_class(is_spam[reasons == ExclusionReason.NONE]) else np.zeros_like(reasons)
    )


def find_label_errors(
    metadata: ExampleMetadata,
    margins: Floats,
    reasons: ExclusionReasons,
    parameters: Hyperparameters,
    offset: float,
) -> ExclusionReasons:
    """Return `reasons`, plus the examples that their held-out `margins` contradict.

    An explicit correction is never an error, because missed phishing looks like ham. `offset` lowers the
    margin from which ham is an error.
    """
    is_spam, is_candidate = metadata.is_spam, ~metadata.is_explicit & (reasons == ExclusionReason.NONE)
    cutoff = max(parameters.min_spam_margin, float(np.median(margins[is_spam])) - parameters.spam_spread)
    is_regular = _is_regular_sender(metadata, reasons == ExclusionReason.NONE, parameters)
    reasons = reasons.copy()
    reasons[is_candidate & ~is_spam & ~is_regular & (margins > cutoff - offset)] = (
        ExclusionReason.LOOKS_LIKE_SPAM
    )
    reasons[is_candidate & is_spam & (margins < parameters.max_ham_margin)] = ExclusionReason.LOOKS_LIKE_HAM
    return reasons


def has_label_noise(ham_reasons: ExclusionReasons, parameters: Hyperparameters) -> bool:
    """Return whether more ham looks like spam than correctly labeled ham would."""
    error_count = (ham_reasons == ExclusionReason.LOOKS_LIKE_SPAM).sum()
    return bool(error_count > max(parameters.max_error_rate * len(ham_reasons), _MIN_NOISE_COUNT))


def _is_regular_sender(metadata: ExampleMetadata, is_counted: Labels, parameters: Hyperparameters) -> Labels:
    """Return, per example, whether its domain or address has sent `regular_ham_count` ham and no spam."""
    is_regular = np.zeros(len(is_counted), np.bool_)
    for hashes in metadata.sender_hashes, metadata.address_hashes:
        index = np.unique(hashes, return_inverse=True)[1]
        ham, spam = (np.bincount(index, (metadata.is_spam == label) & is_counted)[index] for label in (0, 1))
        is_regular |= (ham >= parameters.regular_ham_count) & (spam == 0)
    return is_regular


def find_unreliable_users(
    fitter: Fitter, sample: FeatureMatrix, metadata: ExampleMetadata, parameters: Hyperparameters
) -> list[UnreliableUser]:
    """Split the users into groups, and check each group's labels against a fit to all other examples."""
    is_spam, is_explicit, owners, *_ = metadata
    owner_ids, user_index, counts = np.unique(owners, return_inverse=True, return_counts=True)
    groups = np.argsort(np.argsort(-counts, kind="stable"))[user_index] % _USER_GROUP_COUNT
    is_disputed = np.zeros(len(owners), np.bool_)
    for is_tested in ((groups == group) & (owners != SHARED_OWNER) for group in range(_USER_GROUP_COUNT)):
        has_several_owners = len(np.unique(owners[~is_tested])) > 1
        min_size = _MIN_CLASS_SIZE_OF_SEVERAL if has_several_owners else _MIN_CLASS_SIZE_OF_ONE_OWNER
        if is_tested.sum() >= _MIN_DISPUTED_COUNT and count_minority_class(is_spam[~is_tested]) >= min_size:
            [model] = fitter.fit_models([sample.select_rows(~is_tested)], 1)
            margins = compute_margins(model, sample.feature_indices, sample.view_offsets[is_tested])
            is_disputed[is_tested] = (
                np.where(is_spam[is_tested], -margins, margins) > parameters.dispute_margin
            )
    # The only user who receives some shop's mail is not wrong about it.
    is_disputed &= ~_is_regular_sender(metadata, np.ones(len(owners), np.bool_), parameters)
    disputed_counts = {}
    for label in (False, True):
        implicit_count, disputed_implicit, disputed_explicit = (
            np.bincount(user_index, (is_spam == label) & rows, len(owner_ids))
            for rows in (~is_explicit, is_disputed & ~is_explicit, is_disputed & is_explicit)
        )
        max_disputed = np.maximum(
            parameters.max_disputed_rates[label] * implicit_count, _MIN_DISPUTED_COUNT - 1
        )
        includes_explicit = disputed_explicit > _MAX_DISPUTED_CORRECTIONS
        for index in np.flatnonzero(includes_explicit | (disputed_implicit > max_disputed)):
            user = UnreliableUser(owner_ids[index], label, includes_explicit[index])
            disputed_counts[user] = disputed_implicit[index] + disputed_explicit[index]
    # One user who is wrong in bulk makes the others look wrong too, but less so.
    return [user for user, count in disputed_counts.items() if 2 * count > max(disputed_counts.values())]


def exclude_users(users: list[UnreliableUser], metadata: ExampleMetadata) -> ExclusionReasons:
    reasons = np.zeros(len(metadata.is_spam), np.int8)
    for owner, label, includes_explicit in users:
        rows = (metadata.owners == owner) & (metadata.is_spam == label)
        reasons[rows & (includes_explicit | ~metadata.is_explicit)] = ExclusionReason.UNRELIABLE_USER
    return reasons
