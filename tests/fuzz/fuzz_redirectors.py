"""Fuzzes the unwrapping of links, in HTML and in plain text. From the top of the checkout:

NUMBA_BOUNDSCHECK=1 python -m tests.fuzz.fuzz_redirectors 600
"""

import re
import sys

from milter_nb.message.excerpt import split_sections
from milter_nb.message.limits import Budget
from milter_nb.message.redirectors import MAX_WRAPPED_URLS, Unwrapper
from tests.fuzz.driver import run_fuzzer
from tests.fuzz.fuzz_scanners import READER, check_excerpt, run_input

WRAPPERS = (
    b"https://a.example/ https://www.google.com/url? https://google.com/amp/ https://a.cdn.ampproject.org/ "
    b"https://0-a--b-example.translate.goog/? https://urldefense.com/v3/__ https://urldefense.com/v2/url?u= "
    b"http:"
).split()
SYNTAX = (
    "http://|https:|https%3A%2F%2F|%25|%2F|%|b.example|www.|//|?q=|&u=|&amp;|&#|&#x|&colon;|#|@|[::1]|0x7f|"
    "aHR0cHM6Ly9|h0dHA6Ly9|odHRwOi8v|aHR0cCUz|YS5i|__;|*|**A|Kg|-3A__|_x_tr_enc=0,1|_x_tr_hp=|c/s/|漢|。|\n|9999"
)


def fuzz_link(raw):
    url = WRAPPERS[len(raw) % len(WRAPPERS)] + raw
    origins = Unwrapper(Budget()).find_wrapped_origins(url.decode(errors="replace"))
    assert len(origins) <= MAX_WRAPPED_URLS
    assert all(re.fullmatch(rb"(https?|ftp)://[\w.:\[\]-]+", origin) for origin in origins)
    for message in (b"Content-Type: text/html\n\n<a href='%s'>a</a>" % url, b"\n" + url):
        split_sections(check_excerpt(READER.read_stored(message))).links.decode()


if __name__ == "__main__":
    pieces = SYNTAX.encode().split(b"|") + WRAPPERS
    table = [bytes([byte]) for byte in range(0x80)] + [pieces[index % len(pieces)] for index in range(0x80)]
    run_fuzzer(lambda data: run_input(fuzz_link, table, data), float(sys.argv[1]))
