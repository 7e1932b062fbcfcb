import os
import subprocess

import pytest


@pytest.fixture(scope="session")
def shell(tmp_path_factory):
    """Runs a command outside the checkout, with nothing in the environment that leads back."""
    home = tmp_path_factory.mktemp("elsewhere")
    hidden = ("PYTHON", "LD_", "MESHATTN_", "CMAKE_", "VIRTUAL_ENV", "CC", "CXX")
    clean = {k: v for k, v in os.environ.items() if not k.startswith(hidden) or "CCACHE" in k}
    clean["MESHATTN_CACHE_DIR"] = str(home / "cache")

    def run(*command, status=0, **variables):
        done = subprocess.run(
            command,
            cwd=home,
            env=clean | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        assert done.returncode == status, done.stdout
        return done.stdout

    return run
