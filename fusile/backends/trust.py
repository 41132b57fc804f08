"""Whether another user could change what is at a path. The system's administrator could in any case."""

from __future__ import annotations

import contextlib
import functools
import grp
import os
import pwd
import stat


def is_private(descriptor: int) -> bool:
    status = os.fstat(descriptor)
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def exposed_part(folder: str) -> str | None:
    """The first folder or link on an absolute path through which another user could swap what it leads to.

    Missing folders are made, for this user alone. Each is looked at only once those above it are found safe, so none
    can be swapped between the look and its use.
    """
    # In a user namespace, the administrator has whatever number owns the root.
    owners = {os.geteuid(), 0, os.stat(os.sep).st_uid}
    path = os.sep
    for name in folder.split(os.sep):
        parent, path = path, os.path.join(path, name)
        try:
            status = os.lstat(path)
        except FileNotFoundError:
            with contextlib.suppress(FileExistsError):
                os.mkdir(path, 0o700)
            status = os.lstat(path)
        if status.st_uid not in owners:
            return path
        if stat.S_ISLNK(status.st_mode):
            os.stat(path)  # It raises for a loop of links, and for one that leads nowhere.
            if exposed := exposed_part(os.path.join(parent, os.readlink(path))):
                return exposed
        elif _others_may_rename_in(path, status):
            return path
    return None


def _others_may_rename_in(folder: str, status: os.stat_result) -> bool:
    if status.st_mode & stat.S_ISVTX:  # As in /tmp, only an entry's owner may.
        return False
    if status.st_mode & stat.S_IWOTH:
        return True
    return bool(status.st_mode & stat.S_IWGRP) and (not _is_personal(status.st_gid) or _has_access_list(folder))


@functools.cache
def _is_personal(group_id: int) -> bool:
    """Many systems give each user a group of the same name, and let it write all new folders."""
    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(group_id)
    except KeyError:
        return False
    return (group.gr_name, group_id) == (user.pw_name, user.pw_gid) and set(group.gr_mem) <= {user.pw_name}


def _has_access_list(folder: str) -> bool:
    """If so, the group's bits stand for everyone who is on it."""
    return hasattr(os, "listxattr") and "system.posix_acl_access" in os.listxattr(folder)
