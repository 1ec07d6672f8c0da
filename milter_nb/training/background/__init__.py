"""Built-in examples of legitimate mail, which every fit of the fused model gets beside the site's own.

Without them, a site whose ham is all of one kind learns that every other kind is spam. The texts in the TOML
files are model-written. `building` turns them into the excerpts that a fit loads.
"""

import re
from functools import cache
from itertools import batched, cycle
from pathlib import Path
from typing import NamedTuple

import numpy as np
import zstandard

from milter_nb.features.extractor import FeatureBatch
from milter_nb.message.excerpt import Excerpt, join_sections
from milter_nb.models.inference import Indices, Labels
from milter_nb.models.views import BITS, SUBJECT_WORDS

EXCERPTS_PATH = Path(__file__).with_name("excerpts.zst")
BULK_KINDS = ("newsletter", "notice")
PLACEHOLDER_TO = "To: user@example.org"

_MIN_BOUNCE_COUNT, _MAX_OTHER_COUNT = 4, 8
_TO_FIELD = re.compile(rb"\nTo: .*", re.IGNORECASE)
_PLACEHOLDER_TO = b"\n" + PLACEHOLDER_TO.encode()


class BackgroundMail(NamedTuple):
    """Each field has an entry per example."""

    excerpts: list[bytes]
    is_bulk: Labels
    is_bounce: Labels


@cache
def load_background_mail() -> BackgroundMail:
    """EXCERPTS_PATH has NUL-terminated strings: for each example its kind, then the excerpt's sections."""
    strings = zstandard.decompress(EXCERPTS_PATH.read_bytes()).split(b"\0")[:-1]
    entries = [*batched(strings, 1 + len(Excerpt._fields), strict=True)]
    kinds = np.array([entry[0].decode() for entry in entries])
    excerpts = [join_sections(*entry[1:]) for entry in entries]
    return BackgroundMail(excerpts, np.isin(kinds, BULK_KINDS), kinds == "bounce")


def readdress_excerpts(excerpts: list[bytes], site_excerpts: list[bytes]) -> list[bytes]:
    """Give `excerpts` the To fields of `site_excerpts`, or the site's own addresses would indicate spam."""
    fields = [
        match[0] for excerpt in site_excerpts if (match := _TO_FIELD.search(excerpt.partition(b"\0")[0]))
    ]
    if not fields:
        return excerpts
    return [excerpt.replace(_PLACEHOLDER_TO, field, 1) for excerpt, field in zip(excerpts, cycle(fields))]


def find_bounce_features(batch: FeatureBatch, is_bounce: Labels) -> Indices:
    """Return the features that are common in the bounces of `batch` and rare in its other mail.

    Backscatter and true bounces share this boilerplate, so it must get no weight from either. A subject
    can be identical in both, so all of its common features count as boilerplate.
    """
    is_in_bounce = np.repeat(is_bounce, batch.view_offsets[:, -1] - batch.view_offsets[:, 0])
    features, counts = np.unique(batch.feature_indices[is_in_bounce], return_counts=True)
    features = features[counts >= _MIN_BOUNCE_COUNT]
    others = np.sort(batch.feature_indices[~is_in_bounce])
    other_counts = others.searchsorted(features, "right") - others.searchsorted(features)
    return np.asarray(
        features[(other_counts <= _MAX_OTHER_COUNT) | (features >> BITS == SUBJECT_WORDS)], np.int64
    )
