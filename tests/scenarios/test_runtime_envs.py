"""Packages and set-up hooks on the embedded engine. uv installs from wheels that are made here."""

import hashlib
import importlib.metadata
import os
import subprocess
import sys
import zipfile

import pytest

import tidegate as tg
from tidegate.embedded.client import packages
from tidegate.exceptions import ActorDiedError, RuntimeEnvSetupError


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("UV_OFFLINE", "1")
    return tmp_path / "cache/tidegate/packages-v1"


def write_wheel(folder, name, version, source="", needs=()):
    path, about = folder / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{name}.py", f"__version__ = {version!r}\n{source}")
        wheel.writestr(
            f"{about}/METADATA", "\n".join(fields + [f"Requires-Dist: {n}" for n in needs])
        )
        wheel.writestr(
            f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any"
        )
        wheel.writestr(f"{about}/RECORD", "")
    return str(path)


@tg.remote
def version_of(name):
    return getattr(__import__(name), "__version__", None)


def test_requirements_that_are_met_install_nothing(tmp_path, cache):
    version = importlib.metadata.version("numpy")
    text = f"\ufeff# Saved on Windows\r\n\r\nNumPy=={version}  # pinned\r\nabsent; os_name == 'nt'"
    (tmp_path / "requirements.txt").write_text(text)
    tg.init(num_cpus=1, runtime_env={"pip": str(tmp_path / "requirements.txt")})
    for env in ({}, {"uv": ["numpy>=1", "tidegate[dashboard]"]}):
        assert tg.get(version_of.options(runtime_env=env).remote("numpy")) == version
    assert not cache.exists()


def test_each_environment_has_its_own_versions_and_passes_them_on(embedded, tmp_path, cache, capfd):
    (wheels := tmp_path / "wheels").mkdir()
    for version in ("0.1", "0.2"):
        write_wheel(wheels, "iniconfig", version)
    write_wheel(wheels, "gadget", "1.0", needs=["numpy", "iniconfig<0.2"])
    index = ["--no-index", f"--find-links={wheels}"]
    first = {"pip": [*index, "gadget"]}
    second = {"uv": {"packages": ["iniconfig==0.2"], "uv_pip_install_options": index}}

    @tg.remote(runtime_env=first)
    def look():
        code = "import iniconfig; print(iniconfig.__version__, end='')"
        command = subprocess.check_output([sys.executable, "-c", code], text=True)
        children = [version_of, version_of.options(runtime_env=second)]
        return command, *tg.get([child.remote("iniconfig") for child in children])

    assert tg.get(look.remote()) == ("0.1", "0.1", "0.2")
    assert tg.get(version_of.remote("iniconfig")) not in ("0.1", "0.2")
    assert not list(cache.glob("*/site-packages/numpy"))
    assert "Installing" in capfd.readouterr().err
    assert packages.provide(first) and "Installing" not in capfd.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_requirements_file_names_others_beside_it_and_its_hashes_hold(tmp_path, encoding):
    (folder := tmp_path / "my needs").mkdir()
    with open(write_wheel(tmp_path, "gadget", "1.0"), "rb") as wheel:
        digest = hashlib.file_digest(wheel, "sha256").hexdigest()
    (folder / "all.txt").write_text("-r ../sources.txt\n--requirement=pins.txt", encoding)
    (tmp_path / "sources.txt").write_text("--no-index\n-f .", encoding)

    def provide(pin, digest):
        (folder / "pins.txt").write_text(f"{pin} \\\r\n  --hash=sha256:{digest}\r\n", encoding)
        return packages.provide({"pip": str(folder / "all.txt")})

    assert "gadget.py" in os.listdir(provide("Gadget==1.0", digest))
    with pytest.raises(RuntimeEnvSetupError, match="Hash mismatch"):
        provide("Gadget==1.0", "0" * 64)
    assert not packages.provide({"pip": [f"pytest=={pytest.__version__} --hash=sha256:{digest}"]})


@pytest.mark.parametrize("quiet", ["--quiet", "-qq"])
def test_quiet_installer_still_installs(tmp_path, quiet):
    wanted = {"packages": [write_wheel(tmp_path, "gadget", "1.0")], "pip_install_options": [quiet]}
    assert os.path.exists(f"{packages.provide({'pip': wanted})}/gadget.py")


def test_wheel_that_is_built_again_is_installed_again(tmp_path):
    for number in (1, 2):
        wheel = write_wheel(tmp_path, "gadget", "1.0", f"BUILD = {number}")
        os.utime(wheel, (number, number))
        with open(f"{packages.provide({'pip': [wheel]})}/gadget.py") as module:
            assert f"BUILD = {number}" in module.read()


@pytest.mark.parametrize(
    ("env", "kind", "text"),
    [
        ({"pip": ["--no-index", "no-such-gadget"]}, RuntimeEnvSetupError, "no-such-gadget"),
        ({"pip": "requests"}, ValueError, "cannot read 'requests'.*a list such as"),
        ({"pip": {"package": ["six"]}}, ValueError, "Did you mean 'packages'"),
        ({"pip": ["a"], "uv": ["b"]}, ValueError, "both pip and uv"),
        ({"worker_process_setup_hook": 3}, TypeError, "must be a function"),
    ],
)
def test_what_cannot_be_set_up_is_named(env, kind, text, cache):
    with pytest.raises(kind, match=text):
        tg.init(runtime_env=env)
    assert not list(cache.glob("*"))


def test_hook_that_fails_fails_all_that_its_workers_are_given():
    tg.init(num_cpus=1, runtime_env={"worker_process_setup_hook": "os.no_such_hook"})
    for _ in range(2):
        with pytest.raises(RuntimeEnvSetupError, match=r"(?s)setup_hook failed.*no_such_hook"):
            tg.get(version_of.remote("re"))
    with pytest.raises(ActorDiedError, match="no_such_hook"):
        tg.get(tg.remote(type("Idle", (), {})).remote().__ray_ready__.remote())
