"""S/MIME and OpenPGP messages, as OpenSSL and GnuPG make them."""

import base64
import shutil
import subprocess

import pytest

from tests.support.reading import extract_rule_names, extract_text, extract_words, read_message

TEXT = b"The committee approved the orchard lease."
LONG_TEXT = b"".join(b"word%d " % index for index in range(2000)) + TEXT
needs_gpg = pytest.mark.skipif(not shutil.which("gpg"), reason="needs GnuPG")


@pytest.fixture(scope="module")
def run_cms(tmp_path_factory):
    key = tmp_path_factory.mktemp("smime") / "key.pem"
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=example.net"]
    subprocess.run([*request, "-keyout", key, "-out", key], check=True, capture_output=True)

    def run_cms(content, *options):
        command = ["openssl", "cms", *options, "-recip" if "-encrypt" in options else "-signer", key]
        return subprocess.run(command, input=content, check=True, capture_output=True).stdout

    return run_cms


@pytest.fixture(scope="module")
def run_gpg(tmp_path_factory):
    command = ["gpg", "--homedir", tmp_path_factory.mktemp("gpg"), "--batch", "--armor", "--passphrase", ""]
    subprocess.run(
        [*command, "--quick-generate-key", "kim@example.net", "future-default"],
        check=True,
        capture_output=True,
    )
    yield (
        lambda text, *options: (
            b"Subject: a\n\n"
            + subprocess.run([*command, *options], input=text, check=True, capture_output=True).stdout
        )
    )
    subprocess.run(["gpgconf", *command[1:3], "--kill", "all"], check=True)


@pytest.mark.parametrize("options", [(), ("-stream",)], ids=["DER", "streamed BER"])
def test_opaque_signed_smime_is_read(run_cms, options):
    raw = run_cms(b"Content-Type: text/html\n\n<p>%s</p>" % LONG_TEXT, "-sign", "-nodetach", *options)
    assert extract_text(raw) == LONG_TEXT.decode()
    assert extract_text(run_cms(raw, "-sign", "-nodetach")) == LONG_TEXT.decode()
    assert (
        extract_text(raw.replace(b"application/pkcs7-mime", b"application/octet-stream"))
        == LONG_TEXT.decode()
    )
    assert "encrypted" not in extract_rule_names(raw)


@pytest.mark.parametrize("cipher", ["-aes256", "-aes-256-gcm"])
def test_encrypted_smime_is_a_feature(run_cms, cipher):
    raw = run_cms(TEXT, "-encrypt", cipher)
    assert (extract_words(raw), extract_rule_names(raw)) == (set(), ["encrypted"])


@needs_gpg
@pytest.mark.parametrize("text", [TEXT, LONG_TEXT], ids=["short", "long"])
@pytest.mark.parametrize(
    "options",
    [
        ("--clearsign",),
        ("--sign",),
        ("--sign", "--compress-algo", "zlib"),
        ("--sign", "-z0", "--comment", "A tool"),
    ],
)
def test_signed_openpgp_gives_its_text_and_nothing_else(run_gpg, text, options):
    raw = run_gpg(text, *options)
    assert (extract_text(raw), extract_rule_names(raw)) == (text.decode(), [])


@needs_gpg
def test_armour_gives_no_words_and_encryption_is_a_feature(run_gpg):
    raw = run_gpg(LONG_TEXT, "--encrypt", "--recipient", "kim@example.net")
    header, _, body = raw.partition(b"\n\n")
    for variant in (
        raw,
        header + b"\n\n> " + body.replace(b"\n", b"\r\n> "),
        b"Content-Type: text/html\n\n" + body.replace(b"\n", b"<br>"),
    ):
        assert (extract_words(variant), extract_rule_names(variant)) == (set(), ["encrypted"])
    assert extract_words(run_gpg(b"", "--export")) == set()
    assert extract_rule_names(b"Content-Type: multipart/encrypted; boundary=b\n\n--b\n\n--b--") == [
        "encrypted"
    ]


def test_text_between_armour_lines_is_still_read():
    raw = b"\n-----BEGIN PGP MESSAGE-----\n%s\nclaim your prize\n-----END PGP MESSAGE-----\n" % (b"A" * 64)
    assert extract_words(raw) >= {"claim", "your", "prize"}


def test_countless_ber_elements_exceed_a_limit():
    data = bytes.fromhex("3080 0609 2a864886f70d010702") + b"\x04\x00" * 500_000
    header = b"Content-Type: application/pkcs7-mime\nContent-Transfer-Encoding: base64\n\n"
    assert read_message(header + base64.encodebytes(data)).limit == "work"


def test_the_charset_of_signed_content_does_not_change_the_digest(run_cms):
    header = b"Subject: \xf3\xde\xc5\xd4\n"
    signed = run_cms(b"Content-Type: text/plain; charset=koi8-r\n\n" + TEXT, "-sign", "-nodetach")
    assert read_message(header + signed).digest_subject == read_message(header + b"\n").digest_subject
