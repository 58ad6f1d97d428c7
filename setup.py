"""Builds the kernel launcher and bundles the CUTLASS headers. Kernels compile on first use."""

import importlib.metadata
import shutil
from pathlib import Path

from pybind11.setup_helpers import Pybind11Extension, build_ext
from setuptools import find_packages, setup


class BuildNative(build_ext):
    """Also copies the headers out of NVIDIA's wheel.

    The wheel is only a build requirement: at run time its own requirements would compete with
    the CUDA packages that torch pins.
    """

    def run(self) -> None:
        super().run()
        try:
            wheel = importlib.metadata.distribution("nvidia-cutlass")
        except importlib.metadata.PackageNotFoundError:
            self.warn("nvidia-cutlass is not installed: the cutlass backend will be unavailable")
            return
        headers = Path(str(wheel.locate_file("cutlass_library/source/include")))
        bundled = Path(self.get_ext_fullpath("fmha.native._launcher")).with_name("_cutlass")
        shutil.copytree(headers, bundled, dirs_exist_ok=True)


setup(
    packages=[*find_packages(include=["fmha*"]), "fmha.native._csrc", "fmha._benchmarks"],
    package_dir={"fmha.native._csrc": "csrc", "fmha._benchmarks": "benchmarks"},
    package_data={
        "fmha": ["py.typed", "**/*.pyi", "_cli/_site/*.py"],
        "fmha.integrations": ["**/site-packages/**/*.py", "**/site-packages/*.dist-info/*"],
        "fmha.native._csrc": ["**/*"],
    },
    include_package_data=False,
    # Optional: without a C++ compiler the install succeeds and the native ops say what is missing.
    ext_modules=[
        Pybind11Extension("fmha.native._launcher", ["csrc/launcher.cpp"], cxx_std=17, optional=True)
    ],
    cmdclass={"build_ext": BuildNative},
)
