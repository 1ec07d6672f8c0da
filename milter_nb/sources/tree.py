"""Detects the type of a local path, and finds the mail folders below it."""

import os
import stat
from collections.abc import Iterator

from milter_nb.sources import special_use
from milter_nb.sources.files import DboxDirectory, DirectoryFiles, NamedFile, StandardInput
from milter_nb.sources.folder import Folder, create_read_error
from milter_nb.sources.maildir import MESSAGE_SUBDIRECTORIES, Maildir, is_maildir
from milter_nb.sources.special_use import SpecialFolders


def find_local_folders(path: str, special_folders: SpecialFolders, ham: bool) -> Iterator[Folder]:
    """Yield the mail folders at `path`. If `ham` is true, skip those that `special_folders` excludes from
    ham.
    """
    if path == "-":
        yield StandardInput()
        return
    try:
        stat_result = os.stat(path)
        parent, name = os.path.split(path.rstrip("/"))
        if not stat.S_ISDIR(stat_result.st_mode):
            yield NamedFile(path, stat_result)
        elif is_maildir(path):
            yield Maildir(path)
        elif name in MESSAGE_SUBDIRECTORIES and is_maildir(parent or "."):
            yield Maildir(parent, only_subdirectory=name)
        else:
            yield from _walk_tree(path, special_folders, ham)
    except OSError as error:
        raise create_read_error(error.filename or path, error) from error


def _walk_tree(root: str, special_folders: SpecialFolders, ham: bool) -> Iterator[Folder]:
    pending_directories = [root]
    visited_inodes = set()  # Symbolic links may form a loop.
    while pending_directories:
        directory = pending_directories.pop()
        try:
            stat_result = os.stat(directory)
            if (stat_result.st_dev, stat_result.st_ino) in visited_inodes:
                continue
            visited_inodes.add((stat_result.st_dev, stat_result.st_ino))
            files, subdirectories = _list_children(directory)
        except FileNotFoundError:
            continue
        if is_maildir(directory):
            yield Maildir(directory)
            subdirectories = [name for name in subdirectories if name not in (*MESSAGE_SUBDIRECTORIES, "tmp")]
        elif special_use.is_dbox_directory(directory, files + subdirectories):
            yield DboxDirectory(directory, files)
            continue
        elif files := [name for name in files if _should_read_file(name, special_folders, ham)]:
            yield DirectoryFiles(directory, files)
        child_paths = (os.path.join(directory, name) for name in sorted(subdirectories, reverse=True))
        pending_directories += (
            path for path in child_paths if _should_enter_directory(path, special_folders, ham)
        )


def _list_children(directory: str) -> tuple[list[str], list[str]]:
    """Return the names of the files and of the subdirectories in `directory`."""
    files: list[str] = []
    subdirectories: list[str] = []
    with os.scandir(directory) as children:
        for child in children:
            is_directory = os.path.isdir(child) if child.is_symlink() else child.is_dir()
            (subdirectories if is_directory else files).append(child.name)
    return files, subdirectories


def _should_read_file(name: str, special_folders: SpecialFolders, ham: bool) -> bool:
    return not (special_use.is_metadata_file(name) or (ham and special_folders.is_not_ham(name)))


def _should_enter_directory(path: str, special_folders: SpecialFolders, ham: bool) -> bool:
    name = os.path.basename(path)
    if ham and special_folders.is_not_ham(name):
        return False
    if is_maildir(path):
        return not special_folders.is_trash_drafts_or_sent(name)
    # An inaccessible Maildir++ folder cannot be told from a hidden directory. Include it, so that the
    # permission error is reported.
    return not special_use.is_metadata_file(name) or (
        is_maildir(os.path.dirname(path)) and not os.access(path, os.X_OK, effective_ids=True)
    )
