"""Recognizes a document by its content, since a sender chooses the media type and the file name."""

PDF_SIGNATURE, ZIP_SIGNATURE = b"%PDF-", b"PK\3\4"
_OFFICE_MEMBER_NAMES = (b"[Content_Types].xml", b"_rels/.rels", b"content.xml")


def is_office_file(data: bytes) -> bool:
    """Return whether `data` looks like a zip archive with an Office Open XML or OpenDocument member."""
    return ZIP_SIGNATURE in data and any(name in data for name in _OFFICE_MEMBER_NAMES)


def is_pdf_file(data: bytes) -> bool:
    """Return whether `data` has a PDF header. Viewers accept junk before it."""
    return PDF_SIGNATURE in data
