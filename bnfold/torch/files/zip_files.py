"""List and check the zip archives that `torch.save` and `torch.export.save` write."""

import zipfile
import zlib
from pathlib import Path

from bnfold.errors import InputError


def entries(path: Path) -> list[str]:
    """The names in the archive. Empty if the file is no zip archive."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.namelist()
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return []


def check_checksums(path: Path) -> None:
    """Raise if an entry fails its checksum. PyTorch checks none, and would load damaged weights."""
    if not entries(path):
        return
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            if not entry.CRC:  # as after torch.serialization.set_crc32_options(False)
                continue
            try:
                with archive.open(entry) as content:
                    while content.read(1 << 20):
                        pass
            except (zipfile.BadZipFile, zlib.error, EOFError):
                problem = f"{entry.filename[:80]!r} does not match its checksum"
                raise InputError(f"{path} is damaged: {problem}. Copy or save it again") from None
