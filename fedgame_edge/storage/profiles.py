"""Loads profiles: TOML files with the resource limits for a type of gateway or network link."""

import platform
import sys
import tomllib
from collections.abc import Iterable
from pathlib import Path

from fedgame_edge.schema.settings import Profile
from fedgame_edge.util import serialization
from fedgame_edge.util.errors import InputError

# The wheel has the directory inside the package, and a source checkout has it beside the package.
PROFILE_DIRECTORY = next(filter(Path.is_dir, (each / "firmware_profiles" for each in Path(__file__).parents[1:3])))


def get_max_meter_days(profile: Profile) -> int:
    return profile.max_meter_days or get_max_meter_days(merge_profiles([]))


def list_bundled_profiles() -> list[str]:
    return sorted(path.stem for path in PROFILE_DIRECTORY.glob("*.toml"))


def read_profile(name: str) -> dict[str, object]:
    """Return the validated settings of a profile. `name` is a bundled profile's name, or a file path."""
    bundled_names = list_bundled_profiles()
    path = PROFILE_DIRECTORY / f"{name}.toml" if name in bundled_names else Path(name)
    try:
        values = tomllib.loads(path.read_text("utf-8-sig"))
        if unknown_keys := values.keys() - serialization.list_keys(Profile):
            raise ValueError(f"there is no setting {min(unknown_keys)!r}")
        serialization.build_record(Profile, values)
    except OSError as error:
        raise InputError(f"no profile {name!r}: give a TOML file, or one of {', '.join(bundled_names)}") from error
    except ValueError as error:
        raise InputError(f"profile {name}: {error}") from error
    return values


def detect_hardware_profile() -> str:
    """Return the name of the bundled profile for this machine's architecture."""
    if sys.maxsize < 2**32:
        return "arm32-controller"
    return "x86-box" if platform.machine().lower() in ("x86_64", "amd64") else "arm64-gateway"


def merge_profiles(names: Iterable[str]) -> Profile:
    """Apply `names` in order, over this machine's hardware profile and the `cellular` profile."""
    names = [detect_hardware_profile(), "cellular", *names]
    values = {key: value for name in names for key, value in read_profile(name).items()}
    return serialization.build_record(Profile, values | {"description": " + ".join(dict.fromkeys(names))})
