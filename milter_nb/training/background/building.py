"""Rewrites the background's excerpts from its texts: python -m milter_nb.training.background.building

Rendering and parsing the texts takes 0.15 s, which every fit would otherwise repeat.
"""

import tomllib
from random import Random

import zstandard

from milter_nb.message.reader import Reader
from milter_nb.training.background import EXCERPTS_PATH
from milter_nb.training.background.rendering import render_message


def build_excerpts() -> bytes:
    """Return the uncompressed content of EXCERPTS_PATH."""
    reader, paths = Reader(), sorted(EXCERPTS_PATH.parent.glob("*.toml"))
    entries = [
        entry for path in paths for entry in tomllib.loads(path.read_text(encoding="utf-8"))["message"]
    ]
    return b"".join(
        entry["kind"].encode() + b"\0" + reader.read_stored(render_message(entry, Random(index))).excerpt
        for index, entry in enumerate(entries)
    )


if __name__ == "__main__":
    EXCERPTS_PATH.write_bytes(zstandard.compress(build_excerpts(), 19))
