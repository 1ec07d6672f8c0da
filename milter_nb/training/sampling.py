"""Chooses the examples that a fit holds in memory, and those that it must leave out.

Models fitted to a sample score all examples. The final fit takes the sample and the hardest of the rest,
because an example far on the correct side would change nothing. So memory does not grow with the store.
"""

import numpy as np

from milter_nb.features.extractor import FeatureBatch
from milter_nb.features.fact_names import STRUCTURAL_FEATURE_COUNT
from milter_nb.models.cross_validation import CrossValidator
from milter_nb.models.forwarders import find_relay_features
from milter_nb.models.fused import FeatureMatrix, Fitter
from milter_nb.models.hyperparameters import Hyperparameters
from milter_nb.models.inference import Indices
from milter_nb.models.label_noise import (
    ExampleMetadata,
    ExclusionReason,
    ExclusionReasons,
    count_minority_class,
    exclude_users,
    find_label_errors,
    find_unreliable_users,
    has_label_noise,
)
from milter_nb.training.feature_batches import BatchExtractor

MAX_FEATURES_PER_VIEW = 800
_MAX_SAMPLED_HAM, _MAX_SAMPLED_SPAM = 3000, 1000
_CAPACITY = 16 << 20  # Features of four bytes each. It grows with the square root of a larger store.
_DEFAULT_STORE_SIZE = 50_000
_EASY_MARGIN = 0.9


class TrainingSet:
    """The examples that `metadata` describes, oldest first, of which a sample is in memory.

    `policy_reasons` are the exclusions known beforehand, and `background` has the features of further ham.
    """

    def __init__(
        self,
        metadata: ExampleMetadata,
        policy_reasons: ExclusionReasons,
        extractor: BatchExtractor,
        background: FeatureBatch,
    ) -> None:
        example_count = len(metadata.is_spam)
        self.metadata, self.reasons, self._extractor = metadata, policy_reasons, extractor
        self.margins = np.zeros(example_count)  # Held out.
        self.has_margins = False
        self.value_ids = np.zeros((example_count, STRUCTURAL_FEATURE_COUNT), np.int16)
        capacity = int(_CAPACITY * max(example_count / _DEFAULT_STORE_SIZE, 1) ** 0.5)
        start = len(background.feature_indices)
        self._buffer = np.empty(start + capacity, np.int32)
        self._buffer[:start] = background.feature_indices
        self._load_sample(start, start + capacity * 3 // 5)

    def _load_sample(self, start: int, end: int) -> None:
        """The classes alternate, so that both are present if long messages fill the buffer early."""
        is_spam, eligible = self.metadata.is_spam, np.flatnonzero(self.reasons == ExclusionReason.NONE)
        shuffled = eligible[np.argsort(self.metadata.content_hashes[eligible], kind="stable")]
        ham, spam = (
            shuffled[~is_spam[shuffled]][:_MAX_SAMPLED_HAM],
            shuffled[is_spam[shuffled]][:_MAX_SAMPLED_SPAM],
        )
        ranks = np.concatenate([np.arange(len(ham)), np.arange(len(spam))])
        candidates = np.concatenate([ham, spam])[np.argsort(ranks, kind="stable")]
        batch = self._extractor.fill_buffer(candidates, self._buffer, start, end)
        rows = candidates[: len(batch.view_offsets)]
        self._record_batch(rows, batch)
        order = np.argsort(rows)
        self._sample_rows, self._other_rows = rows[order], np.setdiff1d(eligible, rows, assume_unique=True)
        self._sample = FeatureMatrix(self._buffer, batch.view_offsets[order], is_spam[self._sample_rows])
        self._relay_hashes = batch.relay_hashes[order]

    def _record_batch(self, rows: Indices, batch: FeatureBatch) -> None:
        """A message without a sender counts as a sender of its own."""
        metadata, fallback = self.metadata, self.metadata.content_hashes[rows]
        metadata.sender_hashes[rows] = np.where(batch.sender_hashes, batch.sender_hashes, fallback)
        metadata.address_hashes[rows] = np.where(batch.address_hashes, batch.address_hashes, fallback)
        self.value_ids[rows] = batch.value_ids

    def find_muted_features(self, parameters: Hyperparameters) -> Indices:
        return find_relay_features(
            self._sample,
            self.metadata.sender_hashes[self._sample_rows],
            self._relay_hashes,
            parameters.min_relay_ratio,
        )

    def cross_validate(self, fitter: Fitter, parameters: Hyperparameters) -> None:
        """Set `margins`, and add unreliable users and label errors to `reasons`."""
        metadata, sample, sample_rows = self.metadata, self._sample, self._sample_rows
        sample_metadata = metadata.select_rows(sample_rows)
        users = find_unreliable_users(fitter, sample, sample_metadata, parameters)
        reasons = np.where(self.reasons, self.reasons, exclude_users(users, metadata))
        is_used = reasons[sample_rows] == ExclusionReason.NONE
        validator = CrossValidator(fitter, sample, sample_metadata, is_used)
        margins = validator.predict_out_of_fold(*sample[:2], sample_metadata)
        offset = 0.0
        if validator.is_fitted:
            errors = find_label_errors(sample_metadata, margins, reasons[sample_rows], parameters, offset)
            if has_label_noise(errors[~sample.is_spam], parameters):
                # More spam hides among the ham and blurs the folds. Be stricter, and repeat without it.
                offset = parameters.noise_offset
                errors = find_label_errors(sample_metadata, margins, reasons[sample_rows], parameters, offset)
                refitted = CrossValidator(fitter, sample, sample_metadata, errors == ExclusionReason.NONE)
                validator = refitted if refitted.is_fitted else validator
                margins = validator.predict_out_of_fold(*sample[:2], sample_metadata)
        self.margins[sample_rows], self.has_margins = margins, validator.is_fitted

        def score_batch(rows: Indices, batch: FeatureBatch) -> None:
            self._record_batch(rows, batch)
            self.margins[rows] = validator.predict_out_of_fold(*batch[:2], metadata.select_rows(rows))

        [*self._extractor.map_batches(self._other_rows, score_batch)]
        if self.has_margins:
            reasons = find_label_errors(metadata, self.margins, reasons, parameters, offset)
        # If the exclusions leave a class empty, nothing shows which labels are right.
        if count_minority_class(sample.is_spam[reasons[sample_rows] == ExclusionReason.NONE]):
            self.reasons = reasons

    def build_final_matrix(self) -> FeatureMatrix:
        """Return the sample and the hardest other examples, explicit ones first, without the excluded."""
        is_spam, is_used = self.metadata.is_spam, self.reasons == ExclusionReason.NONE
        signed_margins = np.where(is_spam, self.margins, -self.margins)
        hard = self._other_rows[(is_used & (signed_margins < _EASY_MARGIN))[self._other_rows]]
        keys = self.metadata.content_hashes, signed_margins, ~self.metadata.is_explicit
        hard = hard[np.lexsort([key[hard] for key in keys])]
        rows, offsets = self._sample_rows, self._sample.view_offsets
        if len(hard):
            added = self._extractor.fill_buffer(hard, self._buffer, int(offsets.max()), len(self._buffer))
            rows = np.concatenate([rows, hard[: len(added.view_offsets)]])
            offsets = np.concatenate([offsets, added.view_offsets])
        order = np.argsort(rows)
        order = order[is_used[rows[order]]]
        return FeatureMatrix(self._buffer, offsets[order], is_spam[rows[order]])
