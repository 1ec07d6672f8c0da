"""reason=attachment: file names as a mail client decodes them, and in zip archives."""

import base64
import io
import zipfile

import pytest

from milter_nb.errors import ConfigError
from milter_nb.scoring.scorer import Scorer
from tests.support.messages import KIM, add_dkim_pass
from tests.support.mx import run_mx
from tests.support.postfix import needs_postfix
from tests.support.reading import build_multipart

BINARY = "Content-Type: application/octet-stream"
ATTACHMENT = f"{BINARY}\nContent-Disposition: attachment; "


def build_mail(header, body="MZ"):
    return (
        "From: bob@example.net\n" + build_multipart("mixed", "\nsee the file", f"{header}\n\n{body}")
    ).encode()


def build_zip_mail(*names, header=f"{BINARY}; name=a.ZIP"):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, b"MZ")
    return build_mail(
        f"{header}\nContent-Transfer-Encoding: base64", base64.encodebytes(buffer.getvalue()).decode()
    )


def is_blocked(site, raw):
    return Scorer(site.settings).score(raw).reason == "attachment"


@pytest.mark.parametrize(
    "header",
    [
        ATTACHMENT + 'filename="invoice.pdf.EXE"',
        ATTACHMENT + "filename=my invoice 7.exe; size=2",
        ATTACHMENT + 'filename="invoice.exe. ."',
        ATTACHMENT + 'filename="a\\"; b.e\\xe"',
        ATTACHMENT + 'filename="=?utf-8?b?YS5l?=\n =?utf-8?q?x=65?="',
        ATTACHMENT + "filename==?utf-8?b?YS5l?=\n\t=?utf-8?q?x=65?=",
        f"{BINARY}; charset=utf-8 name = a.exe",
        ATTACHMENT + "filename*1=.exe; filename*0=a.pdf",
        ATTACHMENT + "filename=a.pdf; filename*=utf-8''a%E2%80%AEfdp.ex%65",
        ATTACHMENT + "filename=a.exe; filename*=utf-8''a.pdf",
        ATTACHMENT + "filename*=utf-16le''a%00.%00j%00s%00",
        ATTACHMENT + "".join(f"filename*{index}={'a' * 60};\n " for index in range(40)) + "filename*40=.lnk",
        "Content-Type: application/pdf; name=a.com",
        f"{BINARY}; name=a.scr\nContent-Disposition: attachment; filename=a.pdf",
        "Content-Type: text/plain\nContent-Disposition: inline; filename=run.bat",
        f"Content-Type: message/rfc822\n\n{BINARY}; name=a.com",
        build_multipart(
            "alternative", f"{BINARY}; name=a.exe\n\nMZ", "Content-Type: text/html\n\nhi", boundary="in"
        ),
    ],
)
def test_a_blocked_name_is_found_in_every_spelling(site, header):
    assert is_blocked(site, build_mail(header))


@pytest.mark.parametrize(
    "header",
    [
        ATTACHMENT + 'filename="setup.exe.txt"',
        ATTACHMENT + "filename=data.json",
        ATTACHMENT + "filename=exe",
        'Content-Type: message/rfc822; name="Intro to Node.js"',
        'Content-Type: application/pdf; name="Your order at shop.com"',
        'Content-Type: image/png; name="logo@shop.com"',
    ],
)
def test_other_names_pass(site, header):
    assert not is_blocked(site, build_mail(header, "data"))


def test_names_in_a_zip_archive_count_but_not_in_an_ebook(site):
    assert is_blocked(site, build_zip_mail(*map(str, range(2000)), "docs/invoice.pdf.exe"))
    assert is_blocked(site, build_zip_mail("a.vbs", header="Content-Type: application/zip"))
    assert not is_blocked(site, build_zip_mail("invoice.pdf", "chart.js/", "__MACOSX/._chart.js"))
    assert not is_blocked(
        site, build_zip_mail("page.js", header="Content-Type: application/epub+zip; name=a.epub")
    )


def test_the_setting_replaces_the_list_and_a_known_sender_comes_first(site):
    raw = build_mail(ATTACHMENT + "filename=a.exe")
    assert '"a.exe" has a blocked extension' in " ".join(Scorer(site.settings).explain(raw).remarks)
    site.configure(allow=["example.net"])
    assert (is_blocked(site, raw), is_blocked(site, add_dkim_pass(raw))) == (True, False)
    site.configure(blocked_extensions=[])
    assert not is_blocked(site, raw)
    site.configure(blocked_extensions=["*.ISO", ".tar.gz"])
    assert [is_blocked(site, raw.replace(b"exe", name)) for name in (b"exe", b"iso", b"tar.gz")] == [
        False,
        True,
        True,
    ]
    site.configure(blocked_extensions=["exe, bat"])
    with pytest.raises(ConfigError, match="one per entry"):
        Scorer(site.settings)


@needs_postfix
def test_an_untrained_milter_flags_an_executable_through_postfix(site):
    with run_mx(site) as mx:
        mx.postfix.send_message(build_mail(ATTACHMENT + "filename=invoice.pdf.exe"), KIM)
        assert "verdict=spam reason=attachment" in mx.milter.read_log()
