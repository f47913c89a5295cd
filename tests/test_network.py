import errno
import socket
import ssl
import threading

import pytest
from huggingface_hub.errors import OfflineModeIsEnabled

from infctx import network


def caused_by(cause):
    error = RuntimeError("wrapped")
    error.__cause__ = cause
    return error


def s3_error(status):
    error = Exception()
    error.response = {"ResponseMetadata": {"HTTPStatusCode": status}}
    return caused_by(error)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (caused_by(ConnectionResetError()), True),
        (socket.gaierror(), True),
        (OSError(errno.ENETUNREACH, "unreachable"), True),
        (s3_error(503), True),
        (s3_error(403), False),
        (OSError(errno.ENOSPC, "disk full"), False),
        (FileNotFoundError(), False),
        (OfflineModeIsEnabled(), False),
        (caused_by(ssl.SSLCertVerificationError()), False),
    ],
)
def test_which_errors_are_waited_out(error, expected):
    assert network.is_transient(error) == expected


def test_a_request_to_stop_ends_the_wait(monkeypatch):
    attempts = []

    def request():
        attempts.append(1)
        threading.Thread(target=network.stop_waiting).start()
        raise ConnectionError("with a secret")

    monkeypatch.setattr(network, "PATIENCE_SECONDS", 600)
    with network.interruptible(), pytest.raises(network.Unreachable) as caught:
        network.retrying("The server", request)
    assert len(attempts) == 1
    assert "secret" not in str(caught.value)
