"""Every kernel, with each signature that a command calls it with.

An unlisted signature still works, but each service would have to compile it for itself.
"""

from typing import Any, NamedTuple

from numba import boolean, float32, float64, int32, int64, typeof, types, uint8, uint64

from milter_nb.auth import canonicalization
from milter_nb.features import hashing, phrases
from milter_nb.message import deobfuscation, header_scanner, mime, normalization, transfer_encoding
from milter_nb.message.html import links, parser_state, redirector_spans, scanner
from milter_nb.milter import content
from milter_nb.models import base_model, inference, naive_bayes, svm


class Specialization(NamedTuple):
    """A `kernel` and the types of its arguments."""

    kernel: Any
    signature: tuple[Any, ...]


def _specialize(kernel: Any, *signature: Any) -> Specialization:
    return Specialization(kernel, signature)


_BYTES, _BUFFER = typeof(b""), typeof(bytearray())
_BOOLS, _UINT8S, _INT32S, _INT64S, _UINT64S, _FLOATS = (
    element[::1] for element in (boolean, uint8, int32, int64, uint64, float64)
)
_INT32_ROWS, _INT64_ROWS, _FLOAT32_ROWS, _FLOAT_ROWS = (
    element[:, ::1] for element in (int32, int64, float32, float64)
)
_PARSER_STATES = typeof(parser_state.create_parser_states())
_MODEL = (_INT32S, _FLOAT_ROWS, float64, _FLOATS)
_MAPPED_MODEL = (_INT32S.copy(readonly=True), *_MODEL[1:])
_FEATURES = (_INT32S, _INT64_ROWS)

# The slowest to compile come first, so that the processes finish together.
# fmt: off
SPECIALIZATIONS = [
    _specialize(scanner.scan_html, _BYTES, _PARSER_STATES, int64, *[_BUFFER] * 4, types.UniTuple(int64, 4)),
    _specialize(
        hashing.hash_features,
        _BYTES, _UINT64S, _INT64_ROWS, _UINT8S, _INT32S, _INT32_ROWS, _INT64_ROWS, _INT64_ROWS, int64,
        boolean, int64,
    ),
    _specialize(deobfuscation.deobfuscate_text, _BUFFER, int64, _BUFFER),
    _specialize(inference.compute_batch_log_odds, *_MODEL, *_FEATURES, _FLOAT_ROWS, _FLOATS),
    _specialize(header_scanner.scan_headers, _BYTES, int64, int64, _BUFFER, _INT64S),
    _specialize(inference.compute_log_odds, *_MAPPED_MODEL, *_FEATURES, int64, _FLOAT_ROWS),
    _specialize(
        canonicalization.write_signed_text,
        _BYTES, _INT64_ROWS, int64, _BYTES, boolean, _BUFFER, _BUFFER,
    ),
    _specialize(content.gather_content, _BYTES, int64, boolean, boolean, _INT32S, _INT64S, _BUFFER),
    _specialize(normalization.write_plain_text, _BYTES, _BUFFER, int64),
    _specialize(phrases._insert_phrase, _BYTES, _INT64_ROWS, _UINT64S),
    _specialize(
        svm.fit_view,
        *_FEATURES, int64, _BOOLS, _FLOATS, _INT64_ROWS, _INT64S, float64, _FLOAT32_ROWS, _FLOAT_ROWS,
        _INT32S,
    ),
    _specialize(transfer_encoding._decode_to_buffer, _BYTES, int64, int64, boolean, _BUFFER),
    _specialize(redirector_spans.find_bare_redirectors, _BUFFER, int64, _INT64_ROWS),
    _specialize(links.has_noncanonical_url, _BUFFER, int64),
    _specialize(header_scanner.index_fields, _BYTES, int64, int64, _INT64_ROWS, _INT64_ROWS),
    _specialize(mime._find_parts, _BYTES, int64, int64, _BYTES, _INT64_ROWS, int64, int64),
    _specialize(mime._find_inserted_break, _BYTES, int64),
    _specialize(canonicalization._write_relaxed_chunk, _BYTES, int64, int64, _BUFFER),
    _specialize(canonicalization._find_body_end, _BYTES, int64, boolean),
    _specialize(naive_bayes.count_terms, *_FEATURES, _BOOLS, _INT32_ROWS),
    _specialize(base_model.sum_weights, _FLOATS, _INT64S),
]
# fmt: on
