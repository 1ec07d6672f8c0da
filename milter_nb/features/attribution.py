"""Gives each feature a readable name, and attributes it to the header, line or structural feature it came
from.
"""

from bisect import bisect_right
from itertools import accumulate
from typing import NamedTuple

from milter_nb.features import fact_names, facts, kinds
from milter_nb.message.excerpt import (
    DOCUMENT_LINKS_PREFIX,
    DOCUMENT_TEXT_PREFIX,
    POSSIBLY_HIDDEN_PREFIX,
    Excerpt,
    split_sections,
)
lazy from milter_nb.features.stems import stem_word

_MAX_NAME_BYTES = 200
_ANNOTATION_SECTION = Excerpt._fields[-1]
_SECTION_LOCATIONS = dict(zip(Excerpt._fields, ("", "Subject", "text", "HTML", "link", "fact"), strict=True))


class Feature(NamedTuple):
    """A feature as displayed to users. Both field names are JSON keys."""

    field: str
    name: str


class Source(NamedTuple):
    """The origin of a feature: its location in the message, and the text there."""

    location: str  # A header's name, "Subject", "text", "link", "attachment", "HTML" or "fact".
    text: str


class FeatureAttribution:
    """Attributes the features of one `excerpt`.

    Each row of `trace` is a feature's kind, start and end. For a structural feature or a rule, start and end
    are its column or rule number. `structural_row` comes from `compute_structural_features`, and `use_stems`
    says whether words were stemmed.
    """

    def __init__(
        self, excerpt: bytes, trace: list[list[int]], structural_row: list[int], use_stems: bool
    ) -> None:
        self._excerpt, self._trace, self._structural_row, self._use_stems = (
            excerpt,
            trace,
            structural_row,
            use_stems,
        )
        self._section_ends = [*accumulate(len(section) + 1 for section in split_sections(excerpt))]

    def list_features(self) -> list[Feature]:
        return [self._build_feature(*row) for row in self._trace]

    def list_sources(self) -> list[tuple[Source, ...]]:
        """Return the sources of each feature: two for a structural feature or pair, else one."""
        lines = self._excerpt.replace(b"\0", b"\n").split(b"\n")
        line_starts = [0, *accumulate(len(line) + 1 for line in lines)]
        line_sources = [
            self._build_line_source(line, start) for line, start in zip(lines, line_starts, strict=False)
        ]
        sources: list[tuple[Source, ...]] = []
        for kind, start, end in self._trace:
            if kind in (kinds.FACT, kinds.FACT_PAIR):
                sources.append(
                    (
                        Source("fact", self._get_structural_name(start)),
                        Source("fact", self._get_structural_name(end)),
                    )
                )
            elif kind in (kinds.RULE, kinds.SENDER_RULE):
                sources.append((Source("fact", kinds.RULE_NAMES[start]),))
            else:
                offset = end - 1 if kind == kinds.HEADER_ORDER else (start + end) // 2
                sources.append((line_sources[bisect_right(line_starts, offset) - 1],))
        return sources

    def _build_line_source(self, line: bytes, start: int) -> Source:
        section = Excerpt._fields[min(bisect_right(self._section_ends, start), len(Excerpt._fields) - 1)]
        text = line.decode(errors="replace")
        if section == "headers":
            name, _, value = text.partition(":")
            return Source(name, value.strip())
        if section == _ANNOTATION_SECTION and line.startswith(POSSIBLY_HIDDEN_PREFIX):
            return Source("doubtful text", text[len(POSSIBLY_HIDDEN_PREFIX) :])
        if section == _ANNOTATION_SECTION and line.startswith((DOCUMENT_TEXT_PREFIX, DOCUMENT_LINKS_PREFIX)):
            return Source("attachment", text.partition(" ")[2])
        if section == _ANNOTATION_SECTION and text.startswith("from-name "):
            return Source("From", text.partition(" ")[2])
        return Source(
            _SECTION_LOCATIONS[section],
            text.removeprefix("rule ") if section == _ANNOTATION_SECTION else text,
        )

    def _is_possibly_hidden(self, offset: int) -> bool:
        """Return whether `offset` is in the annotation that holds the possibly hidden words."""
        section_start = self._section_ends[-2]
        return offset >= section_start and self._excerpt.startswith(
            POSSIBLY_HIDDEN_PREFIX, self._excerpt.rfind(b"\n", section_start, offset) + 1 or section_start
        )

    def _get_structural_name(self, column: int) -> str:
        if column != fact_names.TOP_LEVEL_DOMAIN:
            return fact_names.VALUE_NAMES[self._structural_row[column]]
        top_level_domain = (
            self._excerpt[self._structural_row[facts.TLD_START] : self._structural_row[facts.TLD_END]]
            .decode()
            .lower()
        )
        return f"From's domain ends in .{top_level_domain}" if top_level_domain else "From has no domain"

    def _build_feature(self, kind: int, start: int, end: int) -> Feature:
        if kind in (kinds.RULE, kinds.SENDER_RULE):
            return Feature("rule", kinds.RULE_NAMES[start])
        if kind in (kinds.FACT, kinds.FACT_PAIR):
            if start == end:
                return Feature("fact", self._get_structural_name(start))
            return Feature(
                "fact-pair", f"{self._get_structural_name(start)}, and {self._get_structural_name(end)}"
            )
        raw_text = self._excerpt[start:end]
        if kind in (kinds.SUBJECT_GRAM, kinds.TEXT_GRAM):
            return Feature(kinds.FIELD_NAMES[kind], repr(raw_text)[1:])
        if kind == kinds.HEADER_ORDER:
            raw_text = raw_text.partition(b":")[0] + b" " + raw_text.rpartition(b"\n")[2]
        name = raw_text[:_MAX_NAME_BYTES].decode(errors="replace").casefold().replace("\n", " ")
        if self._use_stems and kind in (kinds.SUBJECT, kinds.BODY):
            name = stem_word(raw_text)
        if kind == kinds.ANNOTATION:
            field, _, name = name.partition(" ")
        elif kind in (kinds.HEADER_WORD, kinds.HEADER_PAIR):
            line = self._excerpt[self._excerpt.rfind(b"\n", 0, start) + 1 : start]
            field = "header:" + line.partition(b":")[0].decode(errors="replace").lower()
        elif kind == kinds.BODY and self._is_possibly_hidden(start):
            field = POSSIBLY_HIDDEN_PREFIX.decode().strip()
        else:
            field = kinds.FIELD_NAMES[kind]
        return Feature(field, name)
