"""List and read the files under a folder or inside archives, without unpacking anything."""

import hashlib
import io
import lzma
import os
import posixpath
import tarfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from compression.zstd import ZstdError
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import IO, NamedTuple

from gaitlib import GaitError
from gaitlib.files import RUN_MARKER

ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
OTHER_ARCHIVES = {
    ".7z": "7z x",
    ".rar": "unrar x",
    ".gz": "gunzip",
    ".bz2": "bunzip2",
    ".xz": "unxz",
    ".zst": "unzstd",
    ".iso": "7z x",
    ".001": "7z x",
}  # and the command that unpacks each
UNPACK = "which must be unpacked"
PACKED_VIDEO = f"a video in an archive, {UNPACK}"
LOCKED = f"an encrypted archive, {UNPACK} with the password from its publisher: 7z x -p"
JUNK = {"__macosx", "thumbs.db", "desktop.ini", "@eadir"}  # what operating systems leave behind
MAX_FOLDER_DEPTH = 40
MAX_ARCHIVE_DEPTH = 3
MAX_FILE_BYTES = 2**30  # whatever is read whole: an image, an array
MAX_ARCHIVE_BYTES = 4 * 2**40
MAX_ARCHIVE_MEMBERS = 200_000_000  # CASIA-E has nearly a million sequences
HELD_BYTES = 2**28  # of a tar's folder, or of an archive inside another
DAMAGED = (
    tarfile.TarError,
    zipfile.BadZipFile,
    EOFError,
    zlib.error,
    lzma.LZMAError,
    ZstdError,
    OSError,
    RuntimeError,
    KeyError,
)


class File(NamedTuple):
    """In `path`, an archive looks like a folder."""

    path: str
    name: str
    extension: str  # in lower case
    read: Callable[[], bytes]


class Bundle(NamedTuple):
    """Work for one process: whole folders, or an archive (all of it, or the `paths` in it)."""

    archive: str
    paths: list[str]


def is_junk(name: str) -> bool:
    return (name.startswith(".") and name not in (".", "..")) or name.lower() in JUNK


def is_archive(path: str) -> bool:
    return path.lower().endswith(ARCHIVES)


def why_unread(path: str) -> str:
    """For a file that is no image, array or video."""
    extension = posixpath.splitext(path)[1].lower()
    if extension == ".zip":  # any other was opened
        return LOCKED
    if extension in OTHER_ARCHIVES:
        return f"a {extension} archive, {UNPACK}: {OTHER_ARCHIVES[extension]}"
    return f"{extension} files are not read" if extension else "a file without an extension"


def walk(root: Path) -> Iterator[tuple[str, list[str]]]:
    """Each folder and the names of its files. Links are followed, unless they lead back up."""
    if not root.exists():
        raise GaitError(f"{root} does not exist.")
    if not root.is_dir():
        yield root.parent.as_posix(), [root.name]
        return
    waiting = [(root.as_posix(), [os.path.realpath(root)])]  # with the real paths down to each
    while waiting:
        folder, above = waiting.pop()
        if len(above) > MAX_FOLDER_DEPTH + 1:
            raise GaitError(f"{folder} lies past the limit of {MAX_FOLDER_DEPTH} folders deep.")
        try:
            entries = sorted(os.scandir(folder), key=attrgetter("name"))
        except OSError as error:
            raise GaitError(f"{folder} cannot be listed: {error.strerror}.") from None
        entries = [entry for entry in entries if not is_junk(entry.name)]
        names = [entry.name for entry in entries if not entry.is_dir()]
        if RUN_MARKER in names:  # results are never data
            continue
        yield folder, names
        for entry in filter(os.DirEntry.is_dir, reversed(entries)):
            real = f"{above[-1]}{os.sep}{entry.name}"
            real = os.path.realpath(real) if entry.is_symlink() else real
            if real not in above:
                waiting.append((f"{folder.rstrip('/')}/{entry.name}", [*above, real]))


def top(root: Path) -> str:
    """The folder, or archive, that every path starts with."""
    return (root if root.is_dir() or is_archive(root.name) else root.parent).as_posix()


def fingerprint(root: Path) -> str:
    """Changes when any file's name, size or date does. Contents are not read."""
    summary = hashlib.sha256()
    for folder, names in walk(root):
        summary.update(os.fsencode(os.path.relpath(folder, root)))
        for name in names:
            try:
                status = os.stat(f"{folder}/{name}")
            except OSError:  # a broken link, which is named when it is read
                continue
            summary.update(os.fsencode(f"{name} {status.st_size} {status.st_mtime_ns}"))
    return summary.hexdigest()[:16]


def bundles(root: Path, cores: int) -> list[Bundle]:
    """Cut everything under `root` into pieces of work that never split a folder."""
    loose: dict[str, list[str]] = {}
    pieces = []
    for folder, names in walk(root):
        if loose.get(parent := folder.rpartition("/")[0]) == [f"{parent}/"]:
            del loose[parent]  # it is not empty after all
        paths = loose[folder] = [f"{folder}/{name}" for name in names] or [f"{folder}/"]
        for at, path in enumerate(paths):
            if is_archive(path) and (opened := _archive_bundles(path, cores)) is not None:
                pieces += opened
                paths[at] += "/"  # listed as a folder, so that an empty one does not go unnoticed
    return pieces + _deal("", loose, max(4 * cores, len(loose) // 200))


def _archive_bundles(archive: str, cores: int) -> list[Bundle] | None:
    """None if it is locked. A zip can be read from anywhere, but each reader parses its index."""
    if not archive.lower().endswith(".zip"):
        return [Bundle(archive, [])]
    folders = defaultdict(list)
    with _naming(archive), zipfile.ZipFile(archive) as opened:
        members = opened.infolist()
    if any(member.flag_bits & 1 for member in members):
        return None
    _check_total(archive, sum(member.file_size for member in members), len(members))
    for name in (member.filename for member in members):
        path = _inside(archive, name)
        stands_alone = is_archive(name) or name.endswith(("/", "\\"))
        folders[path if stands_alone else posixpath.dirname(path)].append(name)
    nested = sum(map(is_archive, folders))
    return _deal(archive, folders, max(cores, min(nested, 16 * cores)))


def _deal(archive: str, folders: dict[str, list[str]], hands: int) -> list[Bundle]:
    groups = list(folders.values())
    dealt = ([path for group in groups[hand::hands] for path in group] for hand in range(hands))
    return [Bundle(archive, paths) for paths in dealt if paths]


def folders(bundle: Bundle, wanted: tuple[str, ...]) -> Iterator[tuple[str, list[File]]]:
    """Each folder of a bundle and its files, of which those with `wanted` endings can be read.

    A tar's folder comes in parts if its files lie apart, or are too much to hold.
    """
    entries: Iterable[Entry]
    if bundle.archive:
        entries = _archive_entries(bundle.archive, None, bundle.paths, wanted, depth=1)
    else:
        entries = ((path, partial(read_file, path), 0) for path in bundle.paths)
    parent, held = "", 0
    files: list[File] = []
    for path, read, size in entries:
        folder, _, name = path.rpartition("/")
        if files and (folder != parent or held > HELD_BYTES):
            yield parent, files
            files, held = [], 0
        if name:
            files.append(File(path, name, posixpath.splitext(name)[1].lower(), read))
            parent, held = folder, held + size
        else:
            yield folder, []
    if files:
        yield parent, files


def read_file(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            _check_size(path, os.fstat(file.fileno()).st_size)
            return file.read()
    except OSError:  # a broken link or no permission: named later, like any unreadable image
        return b""


Entry = tuple[str, Callable[[], bytes], int]  # a folder's path ends in /; the bytes held for it
Member = tuple[str, int, Callable[[], IO[bytes] | None] | None]  # a folder cannot be opened


def _archive_entries(
    archive: str, file: IO[bytes] | None, only: list[str], wanted: tuple[str, ...], depth: int
) -> Iterator[Entry]:
    if depth > MAX_ARCHIVE_DEPTH:
        raise GaitError(
            f"{archive} is past the limit of {MAX_ARCHIVE_DEPTH} archives inside each other."
        )
    total, is_zip = 0, archive.lower().endswith(".zip")
    members = _zip_members(archive, file, only) if is_zip else _tar_members(archive, file)
    with _naming(archive):
        for count, (name, size, opener) in enumerate(members):
            total += size
            _check_total(archive, total, count)
            name = _inside(archive, name)
            path = f"{archive}/{name}"
            if name == "." or any(map(is_junk, name.split("/"))):
                continue
            read = partial(_read_member, archive, path, size, opener)
            if not opener or is_archive(name):
                yield f"{path}/", bytes, 0
            elif is_zip or not name.lower().endswith(wanted):
                yield path, read, 0
            else:  # a compressed tar cannot go back for it
                yield path, partial(bytes, read()), size
            if opener and is_archive(name):
                inner = io.BytesIO(read()) if size < HELD_BYTES else opener()
                yield from _archive_entries(path, inner, [], wanted, depth + 1)


def _zip_members(archive: str, file: IO[bytes] | None, only: list[str]) -> Iterator[Member]:
    opened = zipfile.ZipFile(file or archive)  # it closes when its last member is let go
    for member in map(opened.getinfo, only or opened.namelist()):
        if member.flag_bits & 1:
            raise GaitError(f"{archive} is {LOCKED}")
        opener = None if member.is_dir() else partial(opened.open, member)
        yield member.filename, member.file_size, opener


def _tar_members(archive: str, file: IO[bytes] | None) -> Iterator[Member]:
    with tarfile.open(None if file else archive, fileobj=file) as opened:
        for member in opened:
            if member.issym() or member.islnk():
                start = posixpath.dirname(member.name) if member.issym() else ""
                _inside(archive, posixpath.join(start, member.linkname))
            opener = None if member.isdir() else partial(opened.extractfile, member)
            yield member.name, member.size, opener
        # tarfile takes a cut or a damaged header for the end. A whole archive ends in zeros.
        opened.fileobj.seek(opened.offset)
        ending = opened.fileobj.read(2**22)
        if len(ending) < tarfile.BLOCKSIZE or any(ending):
            raise EOFError("its end marker is missing")


def _read_member(archive: str, path: str, size: int, opener: Callable | None) -> bytes:
    _check_size(path, size)
    with _naming(archive):
        stream = opener and opener()
        return stream.read() if stream else b""


def _inside(archive: str, name: str) -> str:
    """A member's tidied path, which must stay inside the archive."""
    path = posixpath.normpath(name.replace("\\", "/"))
    if path.startswith(("/", "../")) or path == ".." or path[1:3] == ":/":
        raise GaitError(f"{archive} has a member that escapes its folder: {name}")
    return path


@contextmanager
def _naming(archive: str) -> Iterator[None]:
    try:
        yield
    except DAMAGED as error:
        cause = str(error).splitlines()[0].rstrip(":") if str(error) else type(error).__name__
        raise GaitError(f"{archive} is truncated or damaged ({cause}). Get it again.") from None


def _check_size(path: str, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise GaitError(f"{path} is over the limit of {MAX_FILE_BYTES // 2**20} MB for one file.")


def _check_total(archive: str, size: int, members: int) -> None:
    if size > MAX_ARCHIVE_BYTES or members > MAX_ARCHIVE_MEMBERS:
        limit = f"{MAX_ARCHIVE_BYTES // 2**40} TB or {MAX_ARCHIVE_MEMBERS:,} files"
        raise GaitError(f"{archive} unpacks to more than the limit of {limit}.")
