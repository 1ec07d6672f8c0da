"""The `relay` command: ACL users, TLS and configuration errors."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.redis import needs_redis, run_redis
from tests.support.relay import train_slice
from tests.support.waiting import find_free_port

pytestmark = needs_redis


def test_the_documented_acl_users_work_over_tls_and_no_password_is_logged(create_host, tmp_path):
    manual = (Path(__file__).parents[2] / "docs/several-hosts.md").read_text()
    acl_rules = re.sub(r">\w+", ">s3cret", "\n".join(re.findall(r"(?m)^user (?:trainer|member) .*", manual)))
    openssl_command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    openssl_command += " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    subprocess.run(openssl_command.split(), cwd=tmp_path, check=True, capture_output=True)
    port, cert = find_free_port(), tmp_path / "cert.pem"
    tls_config = (
        f"tls-port {port}\ntls-cert-file {cert}\ntls-key-file {tmp_path}/key.pem\ntls-auth-clients no\n"
    )

    def start_host(name, login, options=f"?ssl_ca_certs={cert}", hostname="127.0.0.1"):
        return create_host(name, redis_url=f"rediss://{login}@{hostname}:{port}/0{options}").start_relay(
            polls_fast=False
        )

    with run_redis(tmp_path / "redis-with-acl", tls_config + acl_rules):
        trainer, member = start_host("trainer", "trainer:s3cret"), start_host("member", "member:s3cret")
        wrong_password, missing_ca = (
            start_host("wrong-password", "member:s3cret2"),
            start_host("missing-ca", "member:s3cret", ""),
        )
        wrong_hostname = start_host("wrong-hostname", "member:s3cret", hostname="localhost")
        train_slice(member, slice(0, 5))
        member.wait_for_model(5, 5)
        member.add_correspondent(b"one")
        trainer.wait_for_correspondent(b"one")
        member.train("--erase-user", "kim")
        trainer.wait_for_correspondent(b"one", False)
        trainer.add_correspondent(b"two")
        member.wait_for_correspondent(b"two")
        assert "permission" not in (trainer.read_log() + member.read_log()).lower()
        wrong_hostname.wait_for_log("Hostname mismatch")
        wrong_password.wait_for_log("invalid username-password")
        missing_ca.wait_for_log("certificate verify failed")
    member.wait_for_log("Connection")
    assert "s3cret" not in "".join(host.read_log() for host in (trainer, member, wrong_password, missing_ca))


@pytest.mark.parametrize(
    "url", [":s3cret/x@127.0.0.1:{}", ":s3cret@127.0.0.1:{}x", ":s3cret@127.0.0.1:{}?db=x"]
)
def test_a_malformed_url_is_refused_without_being_shown(server, site, url):
    site.configure(redis_url="redis://" + url.format(server.port))
    error = site.run("relay", status=1).stderr
    assert "redis_url is malformed" in error
    assert "s3cret" not in error


def test_a_missing_url_or_extra_is_explained(server, site):
    assert "redis_url is not set" in site.run("relay", status=1).stderr
    site.configure(redis_url=server.url)
    script_without_redis = "import sys; sys.modules['redis'] = None; from milter_nb.cli import main; main()"
    command = [sys.executable, "-c", script_without_redis, "relay", "--config", site.config]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert "pip install '.[redis]'" in result.stderr
