"""The CLI adds its flags to the libraries' messages."""

import re

import pytest

from fedgame_cli.output import adapt_message
from fedgame_edge import InputError, Privacy
from fedgame_edge.federation import consent
from fedgame_edge.outputs.cli_messages import FLAGS
from fedgame_edge.schema.settings import Settings
from tests.support.errors import raises_code
from tests.upgrade.interfaces import list_command_line


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("`max_epsilon` needs `privacy`", "`--max-epsilon` needs `--noise`"),
        ("`join` with `allow_whole_model`", "`join --allow-whole-model`"),
        ("`leave` stops 'privacy' and `other`", "`leave` stops 'privacy' and `other`"),
    ],
)
def test_parameter_names_become_flags(message, expected):
    assert adapt_message(message) == expected


def test_every_mapped_flag_exists():
    assert set(FLAGS.values()) <= set(re.findall(r"--[\w-]+", " ".join(list_command_line())))


def test_sdk_error_has_no_flag_and_the_cli_adds_the_hint_for_its_code():
    with raises_code("sharing_with_noise", InputError) as raised:
        consent.check_options(Settings(), consent.ConsentOptions(Privacy(5), share_forecast=True))
    assert "--" not in str(raised.value)
    assert "--no-share-forecast" in adapt_message(str(raised.value), raised.value.code)
