import gc
import os
import re
import shutil
import tempfile

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # otherwise each of about 100 subprocesses recompiles the project

import pytest
from hypothesis import settings

from fedgame_coordinator.brokers.process import find_mosquitto
from tests.support.browser import launch_chromium
from tests.support.shared_sessions import share_onnx_sessions
from tests.support.targets import FLEETS

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

TMPFS_PATH = "/dev/shm"
MIN_FREE_BYTES = 2e9


def pytest_configure():
    """Put temporary files on tmpfs. Each commit syncs four times, and tests only simulate power losses."""
    if "TMPDIR" not in os.environ and os.access(TMPFS_PATH, os.W_OK):
        is_executable = not os.statvfs(TMPFS_PATH).f_flag & os.ST_NOEXEC
        if is_executable and shutil.disk_usage(TMPFS_PATH).free > MIN_FREE_BYTES:
            os.environ["TMPDIR"] = tempfile.tempdir = TMPFS_PATH


def pytest_collection_modifyitems(items):
    """Run the station's many short unit tests last, so that the workers finish together."""
    items.sort(key=lambda item: re.match(r"tests/unit/(?!cli/|coordinator/)", item.nodeid) is not None)


def pytest_collection_finish():
    gc.freeze()  # otherwise each full garbage collection traverses all of torch's objects


@pytest.fixture(scope="session", autouse=True)
def shared_onnx_sessions():
    with share_onnx_sessions():
        yield


def require_dependency(dependency, description):
    if not dependency:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {description}")
    return dependency


@pytest.fixture(scope="session")
def mosquitto():
    return require_dependency(find_mosquitto(), "Mosquitto")


@pytest.fixture(scope="session")
def compiler():
    return require_dependency(shutil.which("cc"), "a C compiler")


@pytest.fixture(scope="session")
def real_data():
    require_dependency(FLEETS.is_dir(), "the real fleet files")
    return FLEETS.parent


@pytest.fixture
def browser():
    with launch_chromium(require_dependency(shutil.which("chromium"), "Chromium")) as browser:
        yield browser
