"""Installs the kit's wheels for one call. The host may have no pip, and is left as it was."""

import os
import sys
import zipfile
from pathlib import Path

KIT = Path(__file__).resolve().parents[2]
FOLDER, MANIFEST = "wheels", "kit.json"


def install(prefix: Path) -> None:
    """Gives `prefix` the `bin`, `lib` and `python` of a build folder, which is what tests use.

    The packages go before the host's, in this process and those that it starts.
    """
    packages = prefix / "python"
    for wheel in (KIT / FOLDER).glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(packages)
    for name in ("bin", "lib"):
        (prefix / name).symlink_to(packages / "meshattn" / name)
    for command in (prefix / "bin").iterdir():
        command.chmod(0o755)
    sys.path.insert(0, str(packages))
    os.environ["PYTHONPATH"] = f"{packages}:{os.environ['PYTHONPATH']}"
    os.environ["MESHATTN_BUILD_DIR"] = str(prefix)
