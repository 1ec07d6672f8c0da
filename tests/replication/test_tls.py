"""Certificate errors from real IMAP and Redis servers name their cause, and their remedy works."""

import re
from contextlib import contextmanager

import pytest

from milter_nb.errors import SourceError
from milter_nb.replication import service
from milter_nb.replication.protocol import create_client
from milter_nb.sources import read_mail
from tests.support.certificates import create_certificates, run_openssl
from tests.support.dovecot import IS_24, needs_dovecot, run_dovecot
from tests.support.redis import needs_redis, run_redis
from tests.support.waiting import find_free_port


@contextmanager
def run_imap_server(directory):
    template = "ssl_server_cert_file = {0}.pem\nssl_server_key_file = {0}.key"
    template = template if IS_24 else "ssl_cert = <{0}.pem\nssl_key = <{0}.key"
    with run_dovecot(extra=template.format(directory / "server")) as server:

        def get_error(ca_file, host="127.0.0.1"):
            url = f"imaps://ann@{host}:{server.imaps_port}/INBOX"
            try:
                list(read_mail([url], server.build_settings(imap_ca_file=ca_file and str(ca_file))))
            except SourceError as error:
                return str(error)
            return None

        yield get_error


@contextmanager
def run_redis_server(directory):
    port, prefix = find_free_port(), directory / "server"
    config = f"tls-port {port}\ntls-cert-file {prefix}.pem\ntls-key-file {prefix}.key\ntls-auth-clients no\n"

    def get_error(ca_file, host="127.0.0.1"):
        log_lines = []
        with create_client(
            f"rediss://{host}:{port}/0" + (f"?ssl_ca_certs={ca_file}" if ca_file else "")
        ) as client:
            service._run_loop(client.ping, "connected", log_lines.append, lambda: not log_lines)
        return None if log_lines == ["connected"] else log_lines[0]

    with run_redis(directory / "redis", config):
        yield get_error


pytestmark = pytest.mark.parametrize(
    ("run_server", "setting"),
    [
        pytest.param(run_imap_server, "imap_ca_file", marks=needs_dovecot),
        pytest.param(run_redis_server, "ssl_ca_certs", marks=needs_redis),
    ],
)


@pytest.fixture(autouse=True)
def disable_retry_delay(monkeypatch):
    monkeypatch.setattr(service, "POLL_SECONDS", 0)


def test_a_ca_without_key_usage_is_named_and_the_suggested_command_fixes_it(tmp_path, run_server, setting):
    create_certificates(tmp_path)
    with run_server(tmp_path) as get_error:
        assert setting in get_error(None)
        error = get_error(tmp_path / "ca.pem")
        assert "keyUsage" in error
        run_openssl(tmp_path, re.search("`(.*)`", error)[1])
        hostname_error = get_error(tmp_path / "new-ca.pem", "localhost")
        assert "host name on the certificate" in hostname_error
        assert setting not in hostname_error
        assert get_error(tmp_path / "new-ca.pem") is None


def test_an_expired_certificate_is_named(tmp_path, run_server, setting):
    create_certificates(tmp_path, "-addext keyUsage=keyCertSign", days=-1)
    with run_server(tmp_path) as get_error:
        error = get_error(tmp_path / "ca.pem")
    assert "Renew" in error
    assert setting not in error
