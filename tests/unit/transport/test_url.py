from contextlib import suppress
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedgame_edge import InputError
from fedgame_edge.ingest.sources.source import create_source
from fedgame_edge.transport.url import Url

PASSWORDS = st.lists(st.sampled_from(["SECRET", "4711", *"/?#@:[]%&= \\\né"]), min_size=1, max_size=6).map("".join)
URL_TEMPLATES = [
    "mqtt://user:{}@localhost/a/b?unit=W",
    "mqtt://user:{}@localhost:1883/a",
    "evcc://do/main:{}@localhost",
    "modbus://:{}@localhost?colour=red",
    "mqtt:/user:{}@localhost/a",
    "mqtt:user:{}@localhost/a",
    "mqtt//user:{}@localhost/a",
    "user:{}@localhost",
]


@settings(max_examples=400)
@given(st.sampled_from(URL_TEMPLATES), PASSWORDS)
def test_password_never_appears_in_output(template, password):
    outputs = []
    for parse_url in (Url, lambda text: create_source(text, "").url):
        try:
            url = parse_url(template.format(password))
            outputs += [str(url), url.path]
            with suppress(InputError):
                outputs.append(str(url.to_broker()))
        except InputError as error:
            outputs += [str(error), str(error.__cause__)]
    assert not any(secret in text.upper() for text in outputs for secret in ("SECRET", "4711"))


@given(PASSWORDS)
def test_any_password_works_when_escaped(password):
    assert Url(f"mqtt://user:{quote(password, safe='')}@localhost/a").to_broker().password == password


@pytest.mark.parametrize("password", ["a/b", "/b", "a?b#c", "a@b", "[a]", "a:1/b"])
def test_unescaped_password_works_if_the_url_is_unambiguous(password):
    url = Url(f"mqtt://user:{password}@localhost:1884/a")
    assert (url.to_broker().password, str(url)) == (password, "mqtt://localhost:1884/a")


@pytest.mark.parametrize("text", ["mqtt://localhost/a@b", "file:/var/log/a:b@c.csv"])
def test_at_sign_in_a_path_does_not_mark_credentials(text):
    assert Url(text).path.endswith(("/a@b", "/a:b@c.csv")) and Url(text).credentials == ("", "")
