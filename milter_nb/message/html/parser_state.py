"""The state of the parser for one HTML part: one NumPy record, which kernels pass as a pointer.

The recipient's screen and mail client are unknown, and only part of CSS is supported. So each element has two
computed styles, or appearances: BEST_CASE resolves uncertainty toward visible, WORST_CASE toward hidden.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

ParserState = Any
Element = Any
Appearance = Any

BEST_CASE, WORST_CASE = range(2)
# The certainty that a declaration applies. SHOW_ONLY ones, such as for phones, can show text but not hide it.
NEVER, SHOW_ONLY, POSSIBLE, CERTAIN = range(4)

MAX_DEPTH = 512  # Browsers nest no deeper.
MAX_KEYS = 8192
MAX_RULES = BUCKET_COUNT = 4096
MAX_CONDITIONS = MAX_DECLARATIONS = 16384
TOKEN_BUFFER_BYTES = 16384
MAX_BLOCK_DEPTH = 16
PROPERTY_COUNT = 28
MAX_STORED_DECLARATIONS = MAX_DECLARATIONS - PROPERTY_COUNT  # Leaves space to parse one more.
STYLE_CACHE_SIZE = 128
MAX_HOSTS = 512
MAX_NONCANONICAL_LINKS = 2048
MAX_REDIRECTORS = 4096


def _define_record(integer_fields: str, **arrays: tuple[Any, ...]) -> np.dtype[Any]:
    fields: list[tuple[Any, ...]] = [(name, np.int64) for name in integer_fields.split()]
    fields += [(name, *dtype_and_shape) for name, dtype_and_shape in arrays.items()]
    return np.dtype((np.record, np.dtype(fields, align=True)))


_APPEARANCE = _define_record("foreground background opacity font_size flag_bits")
# An element's keys are hashes of what selectors test: name, classes, id, attributes and child index.
# `key_bloom` is a 64-bit Bloom filter of them. `ancestor_bloom` has classes and ids, ancestors' included.
_ELEMENT = _define_record(
    "name flag_bits visibility child_count first_key end_key key_bloom"
    " previous_sibling_bloom earlier_siblings_bloom ancestor_bloom",
    appearances=(_APPEARANCE, (2,)),
)
_RULE = _define_record(
    "key next ancestor_bloom first_condition end_condition"
    " first_declaration end_declaration priority certainty"
)
_CSS_BLOCK = _define_record("certainty start end")  # The span is that of its selectors.
_CACHED_STYLE = _define_record("start end first_declaration end_declaration")
_PARSER_STATE = _define_record(
    "steps_left is_limit_exceeded is_quirks_mode has_rules has_attribute_selectors"
    " is_styled is_uncertain has_skipped_rules"  # For the current element.
    " rule_count condition_count declaration_count"
    " selectors_end host_count noncanonical_link_count redirector_count",
    elements=(_ELEMENT, (MAX_DEPTH + 2,)),  # The canvas, the open elements, and one not yet pushed.
    keys=(np.int64, (MAX_KEYS,)),
    rules=(_RULE, (MAX_RULES,)),
    conditions=(_define_record("type key"), (MAX_CONDITIONS,)),
    declarations=(_define_record("property value is_important certainty"), (MAX_DECLARATIONS,)),
    blocks=(_CSS_BLOCK, (MAX_BLOCK_DEPTH,)),  # The open blocks of a stylesheet.
    style_cache=(_CACHED_STYLE, (STYLE_CACHE_SIZE,)),  # Recent style attributes.
    buckets=(np.int16, (BUCKET_COUNT,)),  # The first rule in each hash chain. Rule 0 is unused.
    overflowed=(np.uint8, (BUCKET_COUNT,)),  # Whether a rule for the bucket was dropped.
    values=(np.int32, (2, PROPERTY_COUNT)),  # The current element's cascaded values, per case.
    priorities=(np.int32, (2, PROPERTY_COUNT)),
    token_buffer=(np.uint8, (TOKEN_BUFFER_BYTES,)),  # The selector list or declaration being parsed.
    hosts=(np.int64, (MAX_HOSTS,)),  # Hashes of the hosts that the message links to.
    noncanonical_links=(np.int64, (MAX_NONCANONICAL_LINKS, 2)),  # Spans that need a full URL parser.
    # The links that may wrap another URL: whether the link has no visible content, its start and its end.
    redirectors=(np.int64, (MAX_REDIRECTORS, 3)),
)


def create_parser_states() -> NDArray[Any]:
    """Return an array of one ParserState. Numba would copy a bare record that Python passed."""
    return np.zeros(1, _PARSER_STATE)
