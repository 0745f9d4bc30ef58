"""Asserts an error by its code, so that a test does not depend on the wording of its message."""

import pytest

from fedgame_edge.util.errors import FedgameError


def raises_code(code, error_type=FedgameError):
    """Like `pytest.raises(error_type)`, but the error's `code` must also equal `code`."""

    def check_code(error):
        assert error.code == code, f"expected the code {code!r}, got {error.code!r}: {error}"
        return True

    return pytest.raises(error_type, check=check_code)
