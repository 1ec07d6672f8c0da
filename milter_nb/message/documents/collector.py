"""Finds the documents among the MIME parts of a message, and removes their transfer encoding."""

from milter_nb.message.documents import limits
from milter_nb.message.documents.signatures import PDF_SIGNATURE, ZIP_SIGNATURE, is_office_file, is_pdf_file
from milter_nb.message.mime import Part
from milter_nb.message.transfer_encoding import decode_transfer_encoding

SIGNATURES = (PDF_SIGNATURE, ZIP_SIGNATURE)
_SNIFFED_BYTES = 3400  # Viewers accept 1,024 bytes before a PDF header, which quoted-printable can triple.
_EXTENSIONS = frozenset(
    b"pdf doc docx docm dotx dotm xls xlsx xlsm xltx ppt pptx pptm ppsx potx odt ott ods odp odg".split()
)
_MEDIA_TYPE_PREFIXES = (b"application/pdf", b"application/vnd.openxmlformats", b"application/vnd.oasis")


class DocumentCollector:
    """Call `start_message`, add the parts, and call `pop_documents`. `limit` is set if one was left out."""

    def __init__(self) -> None:
        self.start_message()

    def start_message(self) -> None:
        self.limit: str | None = None
        self._documents: list[bytes] = []
        self._remaining_bytes = limits.MAX_ENCODED_BYTES

    def add_part(self, raw: bytes, part: Part, extension: bytes) -> None:
        """Keep the body of `part` if it is a document. `extension` is that of its file name, in lowercase."""
        prefix_end = min(part.start + _SNIFFED_BYTES, part.end)
        prefix = decode_transfer_encoding(raw, part.start, prefix_end, part.encoding)
        is_zip, is_pdf = prefix.startswith(ZIP_SIGNATURE), is_pdf_file(prefix)
        is_declared = extension in _EXTENSIONS or part.media_type.startswith(_MEDIA_TYPE_PREFIXES)
        if not (is_zip or is_pdf or is_declared):
            return
        if part.end - part.start > self._remaining_bytes:
            if is_pdf or is_office_file(prefix) or (is_zip and is_declared):
                self.limit = limits.LIMIT_NAME
            return
        self._remaining_bytes -= part.end - part.start
        data = decode_transfer_encoding(raw, part.start, part.end, part.encoding)
        if data in self._documents or not (is_office_file(data) or is_pdf_file(data)):
            return
        if len(self._documents) < limits.MAX_DOCUMENTS:
            self._documents.append(data)
        else:
            self.limit = limits.LIMIT_NAME

    def pop_documents(self) -> list[bytes]:
        documents, self._documents = self._documents, []
        return documents
