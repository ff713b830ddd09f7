"""D4RL's files, and how they are fetched.

d4rl_files.csv has each one's path on D4RL's server, with the size and SHA-256 that TensorFlow Datasets lists for it.
"""

import csv
import hashlib
import sys
from pathlib import Path
from typing import NamedTuple

import pooch

from offrl.data.errors import OffrlError

SERVER = "http://rail.eecs.berkeley.edu/datasets/offline_rl"


class File(NamedTuple):
    path: str
    size: int  # in bytes
    sha256: str

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def under(self, data_dir: str | Path) -> Path:
        return Path(data_dir).expanduser() / self.name

    def differs(self, data_dir: str | Path) -> bool:
        """Whether the folder has something else under this name."""
        if not (path := self.under(data_dir)).is_file():
            return False
        with path.open("rb") as content:
            return hashlib.file_digest(content, "sha256").hexdigest() != self.sha256

    def fetch(self, data_dir: str | Path, server: str) -> None:
        """A download appears whole and checked, or not at all. A file that is there is the user's, and stays."""
        if (path := self.under(data_dir)).exists():
            return
        url, cure = f"{server.rstrip('/')}/{self.path}", f"try again, set --config.server, or put it in {path.parent}."
        try:
            pooch.retrieve(url, f"sha256:{self.sha256}", self.name, path.parent, progressbar=sys.stderr.isatty())
        except (OSError, ValueError) as error:
            cause = "it is not the published file" if "SHA256 hash" in str(error) else " ".join(str(error).split())
            raise OffrlError(f"Cannot download {url} ({cause}); {cure}") from None


FILES = {
    (row["dataset"], row["version"]): File(row["path"], int(row["bytes"]), row["sha256"])
    for row in csv.DictReader(Path(__file__).with_suffix(".csv").read_text().splitlines())
}
