"""The one rule for existing files: a command replaces or deletes only what the toolkit wrote, or what the user named.

Before a command works in a folder, it claims the names that it will write there. A list in the folder records them, so
that a later command can tell the toolkit's files from the user's.
"""

from collections.abc import Iterable, Mapping
from itertools import count
from pathlib import Path

from compress.config.spelling import option
from compress.core.files import write_file
from compress.errors import InputError

LEDGER = ".nncompress"


def own_names(folder: Path) -> set[str]:
    """Return the file names that the folder's list records as the toolkit's."""
    path = folder / LEDGER
    return set(path.read_text(encoding="utf-8", errors="replace").splitlines()) if path.is_file() else set()


def foreign_files(folder: Path, names: Iterable[str] | Mapping[str, bytes]) -> list[Path]:
    """Return those of the names that are taken by something that the toolkit did not write.

    A mapping also gives each file's future content. A file that has it already can be written without loss.
    """
    own, contents = own_names(folder), names if isinstance(names, Mapping) else {}
    taken = [name for name in names if name not in own and ((folder / name).exists() or (folder / name).is_symlink())]
    return [
        folder / name
        for name in taken
        if not ((folder / name).is_file() and name in contents and (folder / name).read_bytes() == contents[name])
    ]


def require_unclaimed(folder: Path, names: Iterable[str] | Mapping[str, bytes], remedy: str | None = None) -> None:
    """Raise an InputError if writing these names would overwrite something that the toolkit did not write."""
    if foreign := foreign_files(folder, names):
        remedy = remedy or f"choose another {option('out')}"
        raise InputError(
            f"{foreign[0]} would be overwritten, and nncompress did not write it. Move it away, or {remedy}."
        )


def claim(folder: Path, names: Iterable[str] | Mapping[str, bytes]) -> None:
    """Record names as the toolkit's own, or raise if one is taken. A user's file of the same content stays theirs."""
    names = names if isinstance(names, Mapping) else list(names)
    require_unclaimed(folder, names)
    adopt(folder, [name for name in names if not (folder / name).exists()])


def adopt(folder: Path, names: Iterable[str]) -> None:
    """Record names as the toolkit's own without a check, as is needed for runs from releases that kept no list."""
    own = own_names(folder)
    if new := set(names) - own:
        write_file(folder / LEDGER, "".join(f"{name}\n" for name in sorted(own | new)))


def remove_own_files(folder: Path) -> None:
    """Delete the files in the folder that the toolkit wrote, and its claim to their names."""
    for name in own_names(folder):
        # The list is untrusted, so a name that leads out of the folder is skipped.
        if (path := folder / name).is_file() and path.resolve().is_relative_to(folder.resolve()):
            path.unlink()
    if (folder / LEDGER).exists():
        write_file(folder / LEDGER, "")


def numbered_paths(folder: Path, stem: str, *suffixes: str) -> list[Path]:
    """Return a path for each suffix. Where the user has one of these names, the stem gets a number."""
    stems = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
    names = next(each for stem in stems if not foreign_files(folder, each := [stem + end for end in suffixes]))
    return [folder / name for name in names]


def claim_numbered(folder: Path, stem: str, *suffixes: str) -> list[Path]:
    paths = numbered_paths(folder, stem, *suffixes)
    claim(folder, [path.name for path in paths])
    return paths
