"""Who the workbench answers."""

import socket
from http.client import HTTPConnection
from urllib.parse import urlsplit

import psutil
import pytest
from click.testing import CliRunner

from suture.cli.root import suture as command

pytestmark = pytest.mark.xdist_group("workbench")

SOCKET = "/_nicegui_ws/socket.io/?EIO=4&transport=websocket"
UPGRADE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "c2l4dGVlbiBsZXR0ZXJzLg==",
}


@pytest.fixture
def get(served):
    def get(path, **headers):
        connection = HTTPConnection(urlsplit(served[1]).netloc, timeout=60)
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        connection.close()
        return response

    return get


@pytest.fixture
def cookie(served, get):
    return get(f"/?{urlsplit(served[1]).query}", Accept="text/html").headers["Set-Cookie"].partition(";")[0]


def paths():
    from importlib.metadata import version

    static = f"/_nicegui/{version('nicegui')}/static/nicegui.js"
    return ["/", "/scripts", "/favicon.ico", static, SOCKET.replace("websocket", "polling")]


def test_the_token_becomes_a_cookie_and_leaves_the_address(served, get):
    answer = get(f"/?{urlsplit(served[1]).query}", Accept="text/html")
    assert (answer.status, answer.headers["Location"]) == (303, "/")
    assert {"httponly", "samesite=strict"} <= set(answer.headers["Set-Cookie"].lower().split("; "))


def test_a_script_that_keeps_no_cookies_gets_the_page_by_its_token(served, get):
    answer = get(f"/?{urlsplit(served[1]).query}")
    assert (answer.status, "HttpOnly" in answer.headers["Set-Cookie"]) == (200, True)


@pytest.mark.parametrize("path", paths())
def test_every_route_needs_the_token(get, cookie, path):
    assert get(path, Cookie=cookie).status == 200
    assert get(path).status == 401
    assert get(path, Cookie=cookie[:-1]).status == 401


def test_a_wrong_token_is_refused(get):
    assert [get(f"/?token={token}").status for token in ("", "wrong", "%C3%A9")] == [401] * 3


def test_a_websocket_needs_the_token_and_the_workbenchs_own_origin(served, get, cookie):
    origin = f"http://{urlsplit(served[1]).netloc}"
    assert get(SOCKET, Cookie=cookie, Origin=origin, **UPGRADE).status == 101
    assert get(SOCKET, Origin=origin, **UPGRADE).status == 403
    assert get(SOCKET, Cookie=cookie, Origin="http://127.0.0.1:1", **UPGRADE).status == 403


@pytest.mark.parametrize(
    "header", [{"Host": "other.invalid"}, {"Host": "localhost.other.invalid"}, {"Origin": "null"}], ids=str
)
def test_another_host_or_origin_is_refused_even_with_the_token(get, cookie, header):
    assert get("/", Cookie=cookie, **header).status == 403


def test_pages_are_not_cached_and_may_ask_only_the_workbench(get, cookie):
    headers = get("/", Cookie=cookie).headers
    assert headers["Cache-Control"] == "no-store"
    assert headers["Content-Security-Policy"].startswith("default-src 'self';")


def test_it_listens_on_loopback_alone(served):
    port = urlsplit(served[1]).port
    sockets = [
        each for child in psutil.Process().children() if child.status() != "zombie" for each in child.net_connections()
    ]
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN" and each.laddr.port == port} == {"127.0.0.1"}


def test_a_port_in_use_or_a_missing_folder_is_a_clear_error(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert f"port {port} cannot be used" in CliRunner().invoke(command, ["ui", "--port", port]).output
    assert "no such folder" in CliRunner().invoke(command, ["ui", "--pipeline", str(tmp_path / "no")]).output
