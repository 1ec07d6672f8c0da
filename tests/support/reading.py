"""The reader and the extractor, in process."""

from milter_nb.features.extractor import FEATURE_CONFIGS, Extractor
from milter_nb.message.excerpt import POSSIBLY_HIDDEN_PREFIX, split_sections
from milter_nb.message.reader import Reader

_reader = Reader()
warm_up = _reader.warm_up
read_header = _reader.read_header


def read_message(raw):
    return _reader.read_stored(raw.encode() if isinstance(raw, str) else raw)


def extract_features(raw, phrases=()):
    extractor = Extractor(FEATURE_CONFIGS["fused"]._replace(counts_repeats=True), phrases)
    return set(extractor.extract_with_names(read_message(raw).excerpt)[2])


def extract_words(raw, field="body"):
    return {name for feature_field, name in extract_features(raw) if feature_field == field}


def extract_text(raw):
    return " ".join(split_sections(read_message(raw).excerpt).text.decode().split())


def build_html_message(body):
    return f"Content-Type: text/html; charset=utf-8\n\n{body}"


def _get_annotations(raw, prefix):
    lines = split_sections(read_message(raw).excerpt).annotations.split(b"\n")
    return [line.removeprefix(prefix).decode() for line in lines if line.startswith(prefix)]


def extract_possibly_hidden_text(raw):
    return " ".join(_get_annotations(raw, POSSIBLY_HIDDEN_PREFIX))


def extract_rule_names(raw):
    return _get_annotations(raw, b"rule ")


def extract_links(raw):
    return split_sections(read_message(raw).excerpt).links.decode().splitlines()


def build_multipart(subtype, *children, boundary="edge", closed=True):
    body = "".join(f"--{boundary}\n{child}\n" for child in children) + (
        f"--{boundary}--\nepilogue\n" * closed
    )
    return f'Content-Type: multipart/{subtype};\n boundary="{boundary}"\n\npreamble\n{body}'
