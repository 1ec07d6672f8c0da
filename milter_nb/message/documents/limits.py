"""Resource limits for attached documents.

Counts and sizes apply first, because they give the same result on every host. CPU time and memory are the
backstop for the work inside PDFium, which cannot be counted.
"""

LIMIT_NAME = "attachment"  # The value of `limit=` in the status header.

# Per message.
MAX_DOCUMENTS = 5
MAX_ENCODED_BYTES = 14 << 20
MAX_MESSAGE_CPU_SECONDS = 0.35
MAX_EXCERPT_TEXT_BYTES = 4 << 10
MAX_EXCERPT_LINK_BYTES = 1 << 10

# Per document.
MAX_PAGES = 5
MAX_PAGE_ANNOTATIONS = 500
MAX_ZIP_MEMBERS = 3000
MAX_XML_BYTES = 4 << 20
MAX_XML_ELEMENTS = 30_000
MAX_TEXT_LENGTH = 32 << 10
MAX_LINKS = 100
MAX_LINKS_PER_HOST = 5
MAX_URL_LENGTH = 2000
MAX_CPU_SECONDS = 0.25
MAX_MEMORY_BYTES = 44 << 20  # In addition to the interpreter, the libraries and the document.
