"""Connection features are the same in the milter and in the mail that Postfix stores."""

import re
import ssl

import pytest

from milter_nb.scoring.scorer import Scorer
from tests.support.certificates import create_certificates
from tests.support.dovecot import needs_dovecot
from tests.support.host import create_user, run_filtered_host
from tests.support.noisy_mail import generate_deliveries, generate_stored_mail
from tests.support.postfix import needs_postfix
from tests.support.site import Site

pytestmark = [needs_postfix, needs_dovecot]

CONTENT = generate_deliveries(False, 1, seed=5)[0].content.replace(b"\n", b"\r\n")


@pytest.fixture(
    scope="module", params=[{}, {"milter_helo_macros": ""}], ids=["default macros", "no HELO macros"]
)
def tls_host(request, tmp_path_factory, dovecot):
    site = Site(tmp_path_factory.mktemp("trained"))
    spam, ham = (site.write_folder(generate_stored_mail(is_spam, 60)) for is_spam in (True, False))
    site.train("--spam", spam, "--ham", ham)
    create_certificates(site.root)
    main_cf = request.param | {
        "smtpd_tls_security_level": "may",
        "smtpd_tls_cert_file": site.root / "server.pem",
        "smtpd_tls_key_file": site.root / "server.key",
        "smtpd_tls_CAfile": "",
    }
    root = tmp_path_factory.mktemp("host")
    with run_filtered_host(root, site.db, dovecot, main_cf=main_cf, tag_authenticated=True) as host:
        # Connection evidence is masked until some recorded client has had TLS and a verified name.
        send_message(host, {"addr": "192.0.2.8", "name": "client.example.net"}, has_tls=True)
        yield host


def send_message(host, client, has_tls):
    """Return the message as delivered."""
    user = create_user()
    with host.postfix.open_session(**client) as smtp:
        if has_tls:
            context = ssl.create_default_context()
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            smtp.starttls(context=context)
        smtp.sendmail("sender@example.net", user, CONTENT)
    [delivered] = host.wait_for_mail(user)
    return delivered


@pytest.mark.parametrize("has_tls", [True, False])
@pytest.mark.parametrize(
    ("client", "name_feature"),
    [
        ({"addr": "192.0.2.7", "name": "client.example.net"}, "client name is the HELO name"),
        ({"addr": "IPV6:2001:db8::7", "name": "[UNAVAILABLE]"}, "client has no verified name"),
        ({"addr": "192.0.2.7", "name": "client.example.net", "login": "kim"}, None),
        ({"addr": "10.1.2.3", "name": "client.example.net"}, None),
    ],
    ids=["verified", "unverified", "login", "private"],
)
def test_the_stored_message_has_the_milters_score(tls_host, client, name_feature, has_tls):
    delivered = send_message(tls_host, client, has_tls)
    scorer = Scorer(tls_host.site.settings)
    scorer.refresh()
    explanation = scorer.explain(delivered.raw)
    assert explanation.verdict.score == pytest.approx(float(delivered["X-Spam-Score"]), abs=1e-3)
    names = {name for field, name in explanation.weights if field == "fact"}
    if name_feature:
        assert names >= {name_feature, "connection with TLS" if has_tls else "connection without TLS"}
    else:
        assert [name for name in names if re.match("connection|client|HELO", name)] == []
