import subprocess
import sys

from tests.support import needs_ray, write_script

WITH_AN_ADDRESS = """
ip link set lo up
ip link add outward up type bridge
ip address add 10.77.0.1/24 dev outward
ip route add default dev outward
exec "$0" "$@"
"""
"""In a namespace of its own, where the route leads nowhere."""


def test_ray_that_we_start_listens_on_loopback_alone(tmp_path):
    needs_ray()
    source = """
        import ipaddress, os, psutil, ray, tidegate as tg
        assert ray.util.get_node_ip_address() == "10.77.0.1"
        tg.init(num_cpus=1, engine="ray")
        actor = tg.remote(type("A", (), {"one": lambda _: 1})).remote()
        assert tg.get([tg.remote(lambda: 1).remote(), actor.one.remote()]) == [1, 1]
        found = [each for each in psutil.net_connections() if each.status == "LISTEN"]
        assert len(found) > 3
        for each in found:
            host = ipaddress.ip_address(each.laddr.ip.removeprefix("::ffff:"))
            assert host.is_loopback, (each, psutil.Process(each.pid).name())
        """
    program = sys.executable, write_script(tmp_path, source)
    command = ["unshare", "--net", "sh", "-ec", WITH_AN_ADDRESS, *program]
    done = subprocess.run(command, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr
