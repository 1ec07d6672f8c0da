"""The options in redis_url."""

import pytest

from milter_nb.errors import ConfigError
from milter_nb.replication.protocol import create_client
from tests.support.redis import needs_redis, run_redis


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("protocol=3", "does not support"),
        ("decode_responses=1", "does not support"),
        ("legacy_responses=false", "does not support"),
        ("encoding=none", "does not support"),
        ("retry=3", "does not support"),
        ("socket_timeout=-1", "valid option values"),
        ("password=a&s3cret=b", "does not support"),
        ("db=x", "malformed"),
        ("ssl_cert_reqs=x", "malformed"),
        ("ssl_ca_certs=/nonexistent", "ssl_ca_certs in redis_url must name a PEM file"),
        ("ssl_ca_certs=%00", "ssl_ca_certs in redis_url must name a PEM file"),
        ("ssl_keyfile=/nonexistent", "ssl_certfile"),
        ("ssl_certfile=/nonexistent&ssl_password=s3cret", "ssl_certfile"),
    ],
)
def test_an_unusable_option_is_refused_before_connecting(query, expected):
    with pytest.raises(ConfigError, match=expected) as raised:
        create_client(f"rediss://:s3cret@127.0.0.1:1/0?{query}")
    assert "s3cret" not in str(raised.value)


@needs_redis
def test_a_unix_socket_url_selects_the_database_and_logs_in(tmp_path):
    config = f"unixsocket {tmp_path}/s\nuser kim on >s3cret +@all\n"
    with (
        run_redis(tmp_path / "redis", config),
        create_client(f"unix://kim@{tmp_path}/s?db=2&password=s3cret") as client,
    ):
        client_info = client.client_info()
    assert (client_info["user"], client_info["db"]) == ("kim", 2)
