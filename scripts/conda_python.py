"""Usage: conda_python.py VERSION ARCH PREFIX. Installs conda-forge's CPython for x86_64 or aarch64 Linux."""

import asyncio
import os
import sys

from rattler import VirtualPackage, install, solve


async def main(version: str, arch: str, prefix: str) -> None:
    platform = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}[arch]
    packages = await solve(
        ["conda-forge"],
        [f"python {version}.* *_cpython"],
        platforms=[platform, "noarch"],
        virtual_packages=VirtualPackage.detect(),
    )
    await install(packages, prefix, show_progress=False)


asyncio.run(main(*sys.argv[1:]))
os._exit(0)  # rattler's threads may outlive the interpreter's shutdown, which then aborts.
