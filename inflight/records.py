"""Files that record a run. A new one takes the name that the user gave, and the earlier one is kept beside it."""

import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from inflight.errors import InflightError

STREAMS = ("/dev/std", "/dev/fd/", "/proc/")  # links to an open descriptor, whose file is not ours to move


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InflightError(f"Cannot write to {path}: {error.strerror}.") from error


def holds_record(path: Path) -> bool:
    return not str(path).startswith(STREAMS) and path.is_file() and path.stat().st_size > 0


def numbered(path: Path) -> Path:
    """steps.1.jsonl for steps.jsonl, or the number after the highest that is there."""
    pattern = re.compile(rf"{re.escape(path.stem)}\.(\d+){re.escape(path.suffix)}")
    taken = [int(found[1]) for each in path.parent.iterdir() if (found := pattern.fullmatch(each.name))]
    return path.with_name(f"{path.stem}.{max(taken, default=0) + 1}{path.suffix}")


def set_aside(path: Path) -> None:
    """Rename the record at `path`, if there is one. A symbolic link stays, and its target is renamed."""
    if holds_record(path):
        target = path.resolve()
        target.rename(numbered(target))


def check_writable(path: Path) -> None:
    """For use before a run, so that it is not made in vain."""
    with writing(path):
        if path.is_dir():
            path.open("a")  # raises, with the system's own words
        if holds_record(path) or not path.exists():
            tempfile.TemporaryFile(dir=path.parent).close()


def write_or_rescue(path: Path, write: Callable[[Path], object]) -> None:
    """If writing to `path` fails after all, as on a full disk, the results go to a temporary folder."""
    try:
        write(path)
    except OSError as error:
        with writing(path):
            write(rescue := Path(tempfile.mkdtemp(prefix="inflight-"), path.name))
        raise InflightError(f"Cannot write to {path}: {error.strerror}. The results are in {rescue}.") from error


def save(path: Path, text: str) -> None:
    def write(place: Path) -> None:
        set_aside(place)
        place.write_text(text, encoding="utf-8", errors="replace")

    write_or_rescue(path, write)
