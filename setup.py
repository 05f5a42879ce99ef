"""Builds the optional CUDA kernels into the package. All other settings are in pyproject.toml."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent


class BuildWithKernels(build_py):
    def run(self) -> None:
        super().run()
        if not (shutil.which("cmake") and shutil.which("nvcc")):
            return
        package = (ROOT if self.editable_mode else Path(self.build_lib)) / "edgepose"
        with tempfile.TemporaryDirectory() as build:
            try:
                subprocess.run(["cmake", "-S", str(ROOT), "-B", build, "-DBUILD_TESTING=OFF"], check=True)
                subprocess.run(["cmake", "--build", build], check=True)
                shutil.copy(Path(build) / "kernels.fatbin", package / "backends")
            except (subprocess.CalledProcessError, OSError) as error:
                print(f"edgepose is installed without its CUDA kernels: {error}", file=sys.stderr)


setup(cmdclass={"build_py": BuildWithKernels})
