"""Loading a result can run code, so nobody else may be able to write to a cache."""

from __future__ import annotations

import contextlib
import functools
import grp
import os
import pwd
import stat

_FIRST_PERSONS_UID = 1000


def check(path: str) -> None:
    found = os.stat(path)
    is_groups = bool(found.st_mode & stat.S_IWGRP)
    is_alone = is_groups and _is_ours_alone(found.st_gid) and not _has_access_list(path)
    # Kubernetes gives a volume to root, and to a group that it makes the pod's user a member of.
    if found.st_uid != os.geteuid() and not (found.st_uid == 0 and is_alone):
        why, advice = "belongs to another user", "Give cache= a folder of your own."
    elif found.st_mode & stat.S_IWOTH or (is_groups and not is_alone):
        why, advice = "can be written to by others", "Give cache= a new folder, or run chmod go-w."
    else:
        return
    raise PermissionError(f"{path} {why}, and loading a result from there can run code. {advice}")


@functools.lru_cache(16)
def _is_ours_alone(gid: int) -> bool:
    """A directory service may not list members, so outside a pod a group must be a personal one."""
    if gid not in (os.getegid(), *os.getgroups()):
        return False
    is_in_pod, uid, own_name = "KUBERNETES_SERVICE_HOST" in os.environ, os.geteuid(), None
    with contextlib.suppress(KeyError):
        own_name = pwd.getpwuid(uid).pw_name
    try:
        group = grp.getgrgid(gid)
    except KeyError:
        return is_in_pod
    if not (is_in_pod or group.gr_name == own_name) or set(group.gr_mem) - {own_name, "root"}:
        return False
    others = (user for user in pwd.getpwall() if user.pw_gid == gid and user.pw_uid != uid)
    return all(user.pw_uid < _FIRST_PERSONS_UID for user in others)


def _has_access_list(path: str) -> bool:
    """With one, the group's bits stand for all whom it names."""
    try:
        return "system.posix_acl_access" in os.listxattr(path)
    except OSError:
        return False
