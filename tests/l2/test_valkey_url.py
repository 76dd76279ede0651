import pytest

from kvshm.server.l2.schemes import open_backend
from kvshm.server.l2.valkey_url import ValkeyUrl
from kvshm.shm_layout.errors import Error


@pytest.mark.parametrize(
    ("url", "location"),
    [
        ("valkey://store", "valkey://store:6379/kvshm"),
        (" REDIS://me:hunter2@store:7000/a/b/ ", "redis://store:7000/a/b"),
        ("redis://store/0", "redis://store:6379/kvshm"),
        ("rediss://[::1]/3/caf%C3%A9?ssl_cert_reqs=none", "rediss://[::1]:6379/3/café"),
    ],
)
def test_a_url_is_shown_in_full_and_without_credentials(url, location):
    assert open_backend(url, None).location == location


def test_the_urls_password_comes_before_the_environments(monkeypatch):
    monkeypatch.setenv("VALKEY_PASSWORD", "from a file\n")
    urls = map(ValkeyUrl.parse, ["valkey://me@store", "valkey://:a%2Fb@c@store"])
    assert [(it.username, it.password) for it in urls] == [("me", "from a file"), (None, "a/b@c")]


@pytest.mark.parametrize(
    ("url", "remedy"),
    [
        ("valkey://", "must be like valkey://"),
        ("valkey://:hunter2@one:1,two:2", "with one host"),
        ("valkey://me:hunter2/x@store", "percent-encode the password"),
        ("valkey://me:123/hunter2@store", "percent-encode the password"),
        ("valkey://me:123#hunter2@store", "percent-encode the password"),
        ("valkey://store/{hunter2}", "has a brace"),
        ("valkey://store/a%0Ab", "control character"),
        ("valkey://store?ssl_cert_reqs=none", "write valkeys://"),
        ("valkeys://store?password=hunter2", "choose from ssl_ca_certs"),
        ("valkeys://store?ssl_cert_reqs=hunter2", "must be required or none"),
        ("valkeys://store?ssl_ca_certs=/no/such/file", "cannot be read"),
        (f"valkeys://store?ssl_certfile={__file__}", "not in PEM"),
    ],
)
def test_a_bad_url_is_refused_and_not_quoted(url, remedy):
    with pytest.raises(Error, match=remedy) as raised:
        open_backend(url, None)
    assert "hunter2" not in str(raised.value)


def test_a_size_is_refused():
    with pytest.raises(Error, match="maxmemory"):
        open_backend("valkey://store", 1)
