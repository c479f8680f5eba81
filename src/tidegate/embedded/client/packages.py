"""Provides the packages that a `runtime_env`'s `pip` or `uv` asks for.

What the present environment lacks is installed by uv into a cached folder, which workers put first
on their path. All else stays the driver's, so that both read each other's pickles.
"""

from __future__ import annotations

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from xxhash import xxh3_128_hexdigest

from tidegate._names import suggest
from tidegate.exceptions import RuntimeEnvSetupError, TidegateWarning

_CACHE = "tidegate/packages-v1"
_DEFAULT_TIMEOUT_S = 600
_WORKING_DIR = "RAY_RUNTIME_ENV_CREATE_WORKING_DIR"
_PATH_OPTION = re.compile(r"(-[rcf]|--requirement|--constraint|--find-links)[\s=]*(.+)")
_QUIET = re.compile("-q+|--quiet")


def provide(env: Mapping[str, Any]) -> str:
    """Return the folder with the missing packages, or "" if none is missing."""
    lines, options = _read_request(env)
    if all(map(_is_met, lines)):
        return ""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", _CACHE)
    folder = cache / _key(lines, options) / "site-packages"
    if not folder.exists():
        print(f"(tidegate) Installing {', '.join(lines)} into {folder}", file=sys.stderr)
        try:
            _install(lines, options, env, folder.parent)
        except (OSError, subprocess.SubprocessError) as error:
            cause = getattr(error, "stderr", None) or error
            raise RuntimeEnvSetupError(
                f"The runtime_env's packages could not be installed into {cache}:\n{cause}"
            ) from None
    return str(folder) if any(folder.iterdir()) else ""


def _read_request(env: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """Return the lines of a requirements file, and the options for the installer."""
    if "pip" in env and "uv" in env:
        raise ValueError("runtime_env has both pip and uv. Give all packages to one of them.")
    tool = "pip" if "pip" in env else "uv"
    given = dict(env[tool]) if isinstance(env[tool], Mapping) else {"packages": env[tool]}
    options_key = "pip_install_options" if tool == "pip" else "uv_pip_install_options"
    unused = (f"{tool}_check", f"{tool}_version")
    for key, value in given.items():
        if key not in (known := ("packages", options_key, *unused)):
            raise ValueError(f"runtime_env's {tool} has no {key!r}. {suggest(key, known)}")
        if key in unused and value:
            text = f"runtime_env's {key} has no effect on the embedded engine."
            warnings.warn(text, TidegateWarning, stacklevel=1)
    lines = given.get("packages")
    if isinstance(lines, str | os.PathLike):
        lines = [f"-r {os.fspath(lines)}"]
    if not isinstance(lines, list | tuple) or not all(isinstance(line, str) for line in lines):
        raise TypeError(
            f"runtime_env's {tool} takes a list of requirements or a file's path, not {lines!r}."
        )
    # We read what uv says, and print none of it.
    options = [each for each in given.get(options_key) or () if not _QUIET.fullmatch(each)]
    return list(_flatten(lines, env, tool)), options


def _flatten(
    lines: Iterable[str], env: Mapping[str, Any], tool: str, inside: tuple[Path, ...] = ()
) -> Iterator[str]:
    """Put each file's lines in the place of its `-r`. `inside` are the files that led here."""
    for line in filter(None, (re.sub(r"(^|\s)#.*", "", line).strip() for line in lines)):
        if not (option := _PATH_OPTION.fullmatch(line)) or "://" in line:
            yield line
            continue
        flag, name = option[1], option[2].strip("'\"")
        name = name.replace(f"${{{_WORKING_DIR}}}", env.get("working_dir", os.getcwd()))
        path = (inside[-1].parent if inside else Path()) / os.path.expandvars(name)
        if flag not in ("-r", "--requirement"):
            yield f"{flag} {path.absolute()}" if path.exists() else line
        elif path.resolve() not in map(Path.resolve, inside):
            yield from _flatten(_read_requirements(path, tool), env, tool, (*inside, path))


def _read_requirements(path: Path, tool: str) -> list[str]:
    try:
        data = path.read_bytes()  # In PowerShell, `pip freeze >` writes UTF-16.
        return re.sub(r"\\\r?\n", " ", data.decode(json.detect_encoding(data))).splitlines()
    except (OSError, UnicodeError) as error:
        raise ValueError(
            f"runtime_env's {tool} cannot read {str(path)!r}: {error}. Give a requirements file "
            "in UTF-8, or a list such as ['requests>=2']."
        ) from None


def _is_met(line: str, extra: str = "", seen: frozenset[str] = frozenset()) -> bool:
    """What is no plain requirement, such as a path or an option, is left to uv."""
    try:
        wanted = Requirement(line.partition("--hash")[0].strip())
        if line in seen or (wanted.marker and not wanted.marker.evaluate({"extra": extra})):
            return True
        present = importlib.metadata.distribution(wanted.name)
    except (InvalidRequirement, importlib.metadata.PackageNotFoundError):
        return False
    if wanted.url or not wanted.specifier.contains(present.version, prereleases=True):
        return False
    needs = present.requires or ()
    return all(_is_met(need, name, seen | {line}) for name in wanted.extras for need in needs)


def _key(lines: list[str], options: list[str]) -> str:
    present = sorted(f"{each.name}=={each.version}" for each in importlib.metadata.distributions())
    edits = sorted(_local_files(" ".join([*lines, *options]).split()))
    return xxh3_128_hexdigest(repr((sys.version, lines, options, present, edits)).encode())


def _local_files(words: list[str]) -> Iterator[tuple[str, int]]:
    """A wheel, a project or a further requirements file may change and keep its name."""
    for word in words:
        path = os.path.expandvars(word).removeprefix("file://").partition("[")[0]
        if os.path.isfile(path):
            yield os.path.abspath(path), os.stat(path).st_mtime_ns
        for root, folders, names in os.walk(path) if path[:1] in "./" else ():
            folders[:] = [name for name in folders if name.isidentifier() and name != "build"]
            for file in (os.path.abspath(os.path.join(root, name)) for name in names):
                yield file, os.lstat(file).st_mtime_ns


def _name_in(line: str) -> str:
    return canonicalize_name(re.split(r"[^\w.-]", line)[0])


def _install(lines: list[str], options: list[str], env: Mapping[str, Any], home: Path) -> None:
    uv = shutil.which("uv", path=sysconfig.get_path("scripts")) or shutil.which("uv")
    if uv is None:
        raise RuntimeEnvSetupError(
            f"This environment does not meet the runtime_env's {', '.join(lines)}, and it takes "
            "uv to make one that does. Run `pip install uv`, or install those packages here."
        )
    timeout_s = env.get("config", {}).get("setup_timeout_seconds", _DEFAULT_TIMEOUT_S)
    variables = {_WORKING_DIR: env.get("working_dir", os.getcwd())}

    def run(requirements: list[str], *flags: str) -> str:
        command = [uv, "pip", "install", "--python", sys.executable, "--color=never", *options]
        return subprocess.run(
            [*command, *flags, "--requirements", "-"],
            input="\n".join(requirements),
            env=os.environ | variables | env.get("env_vars", {}),
            timeout=None if timeout_s == -1 else timeout_s,
            capture_output=True,
            text=True,
            check=True,
        ).stderr

    # Only a dry run in the present environment says what that lacks.
    plan = run(lines, "--dry-run", "--break-system-packages")
    missing = re.findall(r"^ \+ (.+)$", plan, re.MULTILINE)
    if not missing and "Would make no changes" not in plan:
        raise RuntimeEnvSetupError(
            f"With the install options {options}, uv does not say what it would install. Leave "
            f"out any that changes its output. It said: {plan!r}"
        )
    missing = [re.sub(r"==\S+ \(from (.+)\)", r" @ \1", line) for line in missing]
    hashed = {_name_in(line): line for line in lines if "--hash" in line}
    missing = [hashed.get(_name_in(line), line) for line in missing]
    sources = [line for line in lines if re.match(r"-[if]|--(\S*index|find-links|trusted)", line)]
    home.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=home.parent) as scratch:
        target = Path(scratch, "made", "site-packages")
        target.mkdir(parents=True)
        if missing:
            run([*sources, *missing], "--no-deps", "--target", str(target))
        try:
            target.parent.rename(home)
        except OSError:
            if not home.exists():  # Or else another process was quicker.
                raise
