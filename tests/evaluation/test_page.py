"""The report, made from hostile mail and opened in a real browser."""

import re
import shutil
import stat
import subprocess
from html.parser import HTMLParser

import pytest

from milter_nb.evaluation.page import _render_contributions
from milter_nb.evaluation.replay import FeatureContribution
from milter_nb.samples import generate_sample_mail
from tests.support.site import Site

SCRIPT = "</td><script>document.title='owned'</script>"
IMAGE = "<img src=x onerror=alert(1)>"
EXPECTED_TAGS = (
    "html head meta title style body main header h1 h2 p section table tbody tr th td div ul li span footer "
    "svg polyline circle path text"
)

needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")


class ParsedPage(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, text):
        self.texts.append(text)


@pytest.fixture(scope="module")
def evaluation(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("report"))
    *spam, misfiled = generate_sample_mail(True, 41)
    hostile = f'From: "{IMAGE}" <a@example.net>\\nSubject: {SCRIPT}\x1b[2J\u202e'
    misfiled = re.sub(rb"From: .*\nTo: .*\nSubject: .*", hostile.encode(), misfiled, count=1)
    ham = site.write_folder(generate_sample_mail(False, 40))
    (ham / "<b onclick=x>\x1b.eml").write_bytes(misfiled)
    report = site.root / "report.html"
    report.write_text("an older report")
    report.chmod(0o644)
    result = site.run(
        "evaluate", "--spam", site.write_folder(spam), "--ham", ham, "--folds", 3, "--report", report
    )
    return report, result.stdout


def load_in_browser(page):
    """Return the DOM of `page` after Chromium loads it, with DNS resolution disabled."""
    command = ["chromium", "--headless", "--no-sandbox", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command += [f"--user-data-dir={page.parent}/profile", "--dump-dom", page.as_uri()]
    return ParsedPage(subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout)


def test_the_report_is_private_and_refers_to_nothing(evaluation):
    report, _ = evaluation
    markup = report.read_text()
    assert stat.S_IMODE(report.stat().st_mode) == 0o600
    assert not {"src", "href"} & ParsedPage(markup).attributes
    assert not re.search(r"url\(|@import|\bnan\b", markup)


def test_feature_names_are_escaped():
    page = ParsedPage(
        _render_contributions("Strongest", "spam", [FeatureContribution(IMAGE, f"{SCRIPT}\u202e", 1.0)])
    )
    assert {IMAGE, f"{SCRIPT}\\u202e"} <= set(page.texts)


def test_control_characters_in_mail_are_escaped(evaluation):
    _, output = evaluation
    assert SCRIPT in output
    assert "<b onclick=x>\\x1b.eml" in output
    assert not {"\x1b", "\u202e"} & set(output)


@needs_chromium
def test_browser_renders_the_charts_and_treats_mail_as_text(evaluation):
    page = load_in_browser(evaluation[0])
    assert set(page.tags) == set(EXPECTED_TAGS.split())
    assert page.tags.count("svg") == 4
    assert not any(name.startswith("on") for name in page.attributes)
    assert {"ROC curve", "Calibration", "Strongest towards spam under fused"} <= set(page.texts)
    assert any(SCRIPT in text for text in page.texts)
    assert any(IMAGE in text for text in page.texts)


@needs_chromium
def test_content_security_policy_blocks_an_injected_script(evaluation):
    tampered = evaluation[0].with_name("tampered.html")
    tampered.write_text(evaluation[0].read_text().replace("<footer>", f"{SCRIPT}<footer>"))
    page = load_in_browser(tampered)
    assert "script" in page.tags
    assert "owned" not in page.texts
