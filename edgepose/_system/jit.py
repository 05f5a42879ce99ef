"""The compiler settings that all Numba kernels share."""

from __future__ import annotations

import functools
import pickle
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable, TypeVar, cast

from edgepose._system.cache import get_source_digest, read_entry, write_entry
from edgepose._system.old_coverage import hide_old_coverage

with hide_old_coverage():
    import numba
    from numba.core.caching import FunctionCache
    from numba.core.runtime import rtsys
    from numba.core.serialize import dumps
    from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])


class _KernelFiles:
    """One checksummed file for each signature. Numba's own index and data files are neither checked nor synced."""

    def __init__(self, directory: str, name: str, subpackage: str) -> None:
        self._directory = Path(directory)
        self._name = name
        self._subpackage = subpackage

    def _get_path(self, key: Any) -> Path:
        return self._directory / f"{self._name}.{zlib.crc32(repr(key[:2]).encode()):08x}.nbc"  # signature and processor

    def _get_version(self) -> bytes:
        """Return a version tag with the source digest, as Numba's key misses edits to callees in other files."""
        return f"{numba.__version__} {get_source_digest(self._subpackage)} {get_source_digest('core')}".encode()

    def load(self, key: Any) -> Any:
        version, _, pickled = (read_entry(self._get_path(key)) or b"").partition(b"\n")
        stored_key, code = pickle.loads(pickled) if version == self._get_version() else (None, None)
        return code if stored_key == key else None

    def save(self, key: Any, code: Any) -> None:
        write_entry(self._get_path(key), self._get_version() + b"\n" + dumps((key, code)))

    def flush(self) -> None:
        """Do nothing. Numba calls this before a recompilation, which overwrites the files anyway."""


class _KernelCache(FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _KernelFiles(self.cache_path, self._impl.filename_base, function.__module__.split(".")[1])

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Load machine code with only the allocator. Numba's version first imports the whole compiler, and SciPy."""
        rtsys.initialize(context)
        return self._load_overload(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):  # the disk has become full or read-only
            super().save_overload(signature, compiled)


def compile_kernel(function: Function) -> Function:
    """Compile `function` with the GIL released, and keep the machine code on disk."""
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    # A read-only system without a home directory has no cache, and compiles at each start.
    with suppress(RuntimeError):
        compiled._cache = _KernelCache(function)
    return cast(Function, compiled)


def allow_in_kernels(function: Function) -> Function:
    """Let kernels call `function` and pass it as an argument, and return it. Python still calls it uncompiled.

    A `compile_kernel` function is passed by its address in this process, so a kernel that passes one is not cached.
    """
    _register_once(function)
    return function


# Inlining lets Numba remove the reference counting of the arrays that each call passes.
_register_once = functools.lru_cache(maxsize=None)(register_jitable(error_model="numpy", forceinline=True))
