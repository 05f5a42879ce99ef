"""Files that are created once per session, by whichever xdist worker needs them first."""

import fcntl
from contextlib import contextmanager


class SharedFiles:
    def __init__(self, directory):
        self.directory = directory
        directory.mkdir(exist_ok=True)

    @contextmanager
    def hold_lock(self, name):
        """Hold the lock `name`, which excludes every other worker and thread."""
        with (self.directory / f"{name}.lock").open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def get_or_create(self, name, write):
        """Return the path of the file `name`, after calling `write(path)` if it is absent. Do not modify the file."""
        path = self.directory / name
        with self.hold_lock(name):
            if not path.exists():
                write(path)
        return path
