"""Extracts the text and links of the first pages of a PDF with PDFium. Run it only through `service`.

Only pages are closed, because the process exits after one document.
"""

import ctypes
from typing import Any

from pypdfium2 import raw as pdfium

from milter_nb.message.documents import limits
from milter_nb.message.documents.content import ContentBuilder
from milter_nb.message.documents.signatures import PDF_SIGNATURE

_SOFT_HYPHENS = dict.fromkeys((0x02, 0xFFFE))  # PDFium's marks for a hyphen that ends a line.
_ANNOTATION_TEXT_KEYS = {pdfium.FPDF_ANNOT_FREETEXT: b"Contents", pdfium.FPDF_ANNOT_WIDGET: b"V"}
_NO_FONT_PATHS = (ctypes.POINTER(ctypes.c_char) * 1)()


def disable_system_fonts() -> None:
    """Restart PDFium with only its built-in fonts, so that word spacing does not depend on the host."""
    pdfium.FPDF_DestroyLibrary()
    pdfium.FPDF_InitLibraryWithConfig(pdfium.FPDF_LIBRARY_CONFIG(version=2, m_pUserFontPaths=_NO_FONT_PATHS))


def extract_pdf(data: bytes, builder: ContentBuilder) -> None:
    """Add the PDF `data` to `builder`, unless it is invalid or its user password is not empty."""
    data = data[max(data.find(PDF_SIGNATURE), 0) :]
    if not (document := pdfium.FPDF_LoadMemDocument64(data, len(data), None)):
        return
    for index in range(min(pdfium.FPDF_GetPageCount(document), limits.MAX_PAGES)):
        if page := pdfium.FPDF_LoadPage(document, index):
            _add_page_text(page, builder)
            for annotation_index in range(
                min(pdfium.FPDFPage_GetAnnotCount(page), limits.MAX_PAGE_ANNOTATIONS)
            ):
                _add_annotation(document, pdfium.FPDFPage_GetAnnot(page, annotation_index), builder)
            pdfium.FPDF_ClosePage(page)


def _add_page_text(page: Any, builder: ContentBuilder) -> None:
    text_page = pdfium.FPDFText_LoadPage(page)
    count = min(pdfium.FPDFText_CountChars(text_page), builder.remaining_length + 1)
    if count > 0:
        buffer = (ctypes.c_ushort * (2 * count + 1))()  # A character may be a surrogate pair.
        pdfium.FPDFText_GetText(text_page, 0, count, buffer)
        builder.add_text(_decode_utf16(buffer).translate(_SOFT_HYPHENS))
        builder.add_separator()
    pdfium.FPDFText_ClosePage(text_page)


def _add_annotation(document: Any, annotation: Any, builder: ContentBuilder) -> None:
    """Add the target of a link, or the text of a text box or a form field."""
    if link := pdfium.FPDFAnnot_GetLink(annotation):
        action = pdfium.FPDFLink_GetAction(link)
        if size := pdfium.FPDFAction_GetURIPath(document, action, None, 0):
            url = ctypes.create_string_buffer(size)
            pdfium.FPDFAction_GetURIPath(document, action, url, size)
            builder.add_url(url.value.decode(errors="replace"))
    elif key := _ANNOTATION_TEXT_KEYS.get(pdfium.FPDFAnnot_GetSubtype(annotation)):
        size = pdfium.FPDFAnnot_GetStringValue(annotation, key, None, 0)
        buffer = (ctypes.c_ushort * (size // 2))()
        pdfium.FPDFAnnot_GetStringValue(annotation, key, buffer, size)
        builder.add_text(_decode_utf16(buffer))
        builder.add_separator()


def _decode_utf16(buffer: ctypes.Array[ctypes.c_ushort]) -> str:
    return bytes(buffer).decode("utf-16-le", errors="ignore").rstrip("\0")
