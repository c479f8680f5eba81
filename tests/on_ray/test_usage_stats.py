"""Ray's requests go to a proxy on loopback here, which notes them and passes nothing on."""

import http.server
import threading

import pytest

from tests.support import needs_ray, start_script


@pytest.fixture
def asked(tmp_path, monkeypatch):
    needs_ray()
    paths = []

    class Proxy(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever).start()
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.server_port}")
        monkeypatch.setenv("HOME", str(tmp_path))  # Without the file that keeps Ray from asking.
        for name in ("RAY_USAGE_STATS_ENABLED", "no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        yield paths
        proxy.shutdown()


def test_ray_that_we_start_asks_nobody_where_it_is(asked, tmp_path):
    program = """
        import psutil, tidegate as tg

        tg.init(num_cpus=1, engine="ray")
        assert tg.get(tg.remote(abs).remote(-1)) == 1
        print(*(" ".join(child.cmdline()[:3]) for child in psutil.Process().children()))
    """
    out, err = start_script(tmp_path, program).communicate(timeout=150)
    assert "gcs_server" in out, err
    assert "dashboard.py" not in out
    assert asked == []
