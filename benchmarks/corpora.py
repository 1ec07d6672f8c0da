"""Reads labeled corpora for the scripts that fit the base model and run ablations."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from milter_nb.features.extractor import FEATURE_CONFIGS, Extractor, FeatureBatch
from milter_nb.message.reader import Reader
from milter_nb.models.inference import Labels


class Corpus(NamedTuple):
    excerpts: list[bytes]
    is_spam: Labels


def read_corpus(directory: Path) -> Corpus:
    """`directory` has a file `index`, with a line `ham PATH` or `spam PATH` per message, oldest first."""
    rows = [line.split() for line in (directory / "index").read_text().splitlines()]
    reader, excerpts = Reader(), []
    for _, path in rows:
        raw = (directory / path).read_bytes()
        excerpts.append(
            reader.read_stored(raw.partition(b"\n")[2] if raw.startswith(b"From ") else raw).excerpt
        )
    return Corpus(excerpts, np.array([label == "spam" for label, _ in rows]))


def extract_features(excerpts: list[bytes]) -> FeatureBatch:
    batch = Extractor(FEATURE_CONFIGS["fused"], ()).extract_batch(b"".join(excerpts), len(excerpts))
    return batch._replace(feature_indices=batch.feature_indices.copy())
