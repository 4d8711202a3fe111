import os
import shutil

import pytest

from afm.runtime.settings import Settings
from afm_cli.connection import open_platform
from tests.support.command import SMALL_RUN, afm
from tests.support.models import write_checkpoint


@pytest.fixture(scope="session", autouse=True)
def no_settings_from_outside():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AFM_") and name != "AFM_NSJAIL"]:
            patch.delenv(name)
        yield


@pytest.fixture
def settings(tmp_path):
    return Settings(home=tmp_path / "home")


@pytest.fixture
async def platform(settings):
    """Every real service, over real gRPC."""
    async with open_platform(settings, "default") as opened:
        yield opened


@pytest.fixture
def services(platform):
    return platform.services


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A tiny Llama with random weights."""
    return write_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    """The home and output of a shortened quickstart. Tests that change it take `trained_home`."""
    home = tmp_path_factory.mktemp("finished")
    return home, afm(*SMALL_RUN, home=home)


@pytest.fixture
def trained_home(finished_run, tmp_path):
    return shutil.copytree(finished_run[0], tmp_path / "trained")
