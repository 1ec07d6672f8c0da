import json
import re
import subprocess

import pytest

from milter_nb.samples import generate_sample_mail
from tests.support.site import BIN

SPAM, HAM = generate_sample_mail(True, 3, seed=1), generate_sample_mail(False, 3, seed=1)
HOSTILE = (
    b"From: \x1b[2J [red]x <\x07@example.net>\nSubject: =?utf-8?q?=1B]0;title=07=E2=80=AE[/bold]?=\n"
    b"Received: from \x1b[31m by \xc2\x9b\nContent-Type: multipart/mixed; boundary=b\n\n"
    b'--b\nContent-Type: image/png; name="\x1b[1m.png"\n\n'
)


def test_score_reads_an_mbox_and_standard_input(trained):
    mbox = trained.root / "två ord.mbox"
    mbox.write_bytes(
        b"".join(b"From a@example.net Mon Mar  3 09:00:00 2025\n%s\n" % raw for raw in SPAM + HAM)
    )
    results = trained.score_paths(mbox)
    assert [result["verdict"] for result in results] == ["spam"] * 3 + ["ham"] * 3
    assert results[1]["source"] == f"{mbox}:2"
    plain = trained.run("score", "-", stdin=SPAM[0]).stdout.split()
    assert plain[:3] == ["spam", f"{results[0]['probability']:.4f}", f"{results[0]['score']:.3f}"]


@pytest.mark.parametrize(
    "convert",
    [
        lambda raw: raw.replace(b"\n", b"\r\n"),
        lambda raw: raw.replace(b"\n", b"\r"),
        lambda raw: b"\xef\xbb\xbf" + raw,
    ],
    ids=["CRLF", "CR", "byte-order mark"],
)
def test_line_endings_and_byte_order_mark_do_not_change_scores(trained, convert):
    expected = [result["score"] for result in trained.score_paths(trained.write_folder(SPAM + HAM))]
    trained.config.write_bytes(convert(trained.config.read_bytes()))
    assert [
        result["score"] for result in trained.score_paths(trained.write_folder(map(convert, SPAM + HAM)))
    ] == expected


def test_without_training_mail_is_unscored_and_status_says_what_is_needed(site):
    path = site.write_file(SPAM[0])
    assert site.score_paths(path) == [{"source": str(path), "verdict": "unscored", "reason": "untrained"}]
    site.train("--spam", path)
    assert "19 more spam and 50 more ham" in " ".join(site.run("status").stdout.split())


def test_explain(trained):
    path = trained.write_file(SPAM[0])
    result = json.loads(trained.run("explain", "--json", path).stdout)
    assert result["bias"] + sum(item["weight"] for item in result["features"]) == pytest.approx(
        result["score"]
    )
    assert result["score"] == trained.score_paths(path)[0]["score"]
    output = trained.run("explain", path).stdout
    assert all(
        label in output for label in ("From", "Route", "mx.example.org", "MIME defects", "Weight", "bias")
    )
    assert result["bias"] + sum(item["weight"] for item in result["causes"]) == pytest.approx(result["score"])
    rows = re.findall(r"(?m)^ *([-+]\d+\.\d{3})  (\S+)", output)
    assert len(rows) <= 10 + 1
    assert {"From", "Subject", "text", "bias"} <= {location for _, location in rows}
    assert sum(float(weight) for weight, _ in rows) == pytest.approx(result["score"], abs=0.01)
    assert "aaa 0000" not in output  # The model knows only the layout of Date.
    assert "several messages" in trained.run("explain", trained.write_folder(SPAM), status=1).stderr


def test_control_characters_in_mail_are_escaped(trained):
    path = trained.write_file(HOSTILE).rename(trained.root / "a\x1b[2J\nb")
    for command in (["explain"], ["features", "--grams"], ["score"], ["explain", "--json"]):
        output = trained.run(*command, path).stdout
        assert output.replace("\n", "").replace("\t", "").isprintable()
    assert "CloseBoundaryNotFoundDefect" in (output := trained.run("explain", path).stdout)
    assert "[/bold]" in output


def test_features_needs_no_database(site):
    lines = site.run("features", "-", stdin=b"Subject: Lamps\n\nRunning late").stdout.splitlines()
    assert lines == ["subject\tlamps", "body\trunning", "body\tlate"]


def test_invalid_input_and_usage_errors(site):
    assert "holds no mail" in site.run("features", site.write_file(b"\x7fELF\0\0\0\0"), status=1).stderr
    assert "nowhere" in site.run("features", "nowhere", status=1).stderr
    assert "directory is needed" in site.run("status", "--db", site.config, status=1).stderr
    assert "--model" in site.train("--model", "svm", status=2).stderr
    assert "unix:PATH" in site.run("serve", "--listen", "8891", status=2).stderr


@pytest.mark.parametrize("own_mail", [False, True])
def test_demo(site, own_mail):
    mail = (
        "--spam",
        site.write_folder(generate_sample_mail(True, 90)),
        "--ham",
        site.write_folder(generate_sample_mail(False, 80)),
    )
    output = subprocess.check_output([BIN / "milter-nb", "demo", *mail * own_mail], text=True)
    assert ("87 spam and 77 ham" in output) == own_mail
    assert output.count("X-Spam-Flag: YES") == output.count("X-Spam-Flag: NO") == 3
    assert max(map(len, output.splitlines())) <= 80
    first_score = output.partition("X-Spam-Score: ")[2].split()[0]
    assert f"score +{first_score}" in output
