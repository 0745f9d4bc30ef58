"""Loads each ONNX graph once in a process. Loading one takes longer than most tests of a station."""

import functools
from contextlib import contextmanager
from unittest import mock

from fedgame_edge.model import onnx_session
from fedgame_edge.model.onnx_session import OnnxSession

MAX_CACHED_GRAPHS = 32


@contextmanager
def share_onnx_sessions():
    """Memoize the rewriting and loading of graphs by their bytes. Sessions are stateless, and every run is real."""
    memoize, initialize_session = functools.lru_cache(MAX_CACHED_GRAPHS), OnnxSession.__init__

    @memoize
    def load_attributes(model, threads):
        initialize_session(session := object.__new__(OnnxSession), model, threads)
        return vars(session)

    def initialize_from_cache(session, model, threads=1):
        vars(session).update(load_attributes(model, threads))

    rewriters = {name: memoize(getattr(onnx_session, name)) for name in ("prune_zero_input", "make_output_conditional")}
    with (
        mock.patch.object(OnnxSession, "__init__", initialize_from_cache),
        mock.patch.multiple(onnx_session, **rewriters),
    ):
        yield
