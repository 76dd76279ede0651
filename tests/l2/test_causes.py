"""What the log says of each way in which S3 refuses."""

import contextlib
import os

import pytest

from kvshm.server.l2.backend import BackendError
from kvshm.server.l2.bucket import Bucket
from tests.l2 import endpoints


@pytest.fixture
def endpoint(monkeypatch):
    with contextlib.closing(endpoints.FaultyEndpoint()) as created:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in endpoints.environment(created.port).items():
            monkeypatch.setenv(name, value)
        yield created


def explained():
    """Every use of an object starts by asking whether it is there."""
    bucket = Bucket("bucket", "")
    with pytest.raises(BackendError) as raised:
        bucket.has("name")
    text = str(raised.value)
    assert "dummy" not in text
    return text


@pytest.mark.parametrize(
    ("status", "code", "cause"),
    [
        (301, "PermanentRedirect", "another region; set AWS_REGION"),
        (400, "AuthorizationHeaderMalformed", "another region; set AWS_REGION"),
        (400, "ExpiredToken", "token has expired"),
        (400, "InvalidToken", "token is not valid"),
        (400, "SomethingElse", "HTTP 400"),
        (403, "AccessDenied", "access is denied"),
    ],
)
def test_a_refusal_is_named(endpoint, status, code, cause):
    endpoint.status, endpoint.code = status, code
    assert cause in explained()


def test_missing_credentials_are_named(endpoint, monkeypatch):
    """The endpoint also stands in for the metadata service, and has no role to give."""
    assert os.environ["AWS_METADATA_ENDPOINT"] == f"http://127.0.0.1:{endpoint.port}"
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    endpoint.status = 404
    assert "there are no credentials" in explained()


def test_the_environment_is_left_as_it_is(endpoint, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy\n")
    assert not Bucket("bucket", "").has("name")
    assert os.environ["AWS_ACCESS_KEY_ID"] == "dummy\n"
