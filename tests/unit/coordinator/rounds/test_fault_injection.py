"""A sample of the fault benchmark's schedules and mutated messages, with controls which show that they can fail."""

import logging

import pytest

from fedgame_edge.protocol import codecs
from tests.support.fault_schedules import run_schedule
from tests.support.injected_faults import INJECTED_FAULTS, count_schedules_until_detected
from tests.support.message_fuzzing import CRASHED, fuzz_decoders


@pytest.fixture(autouse=True)
def disable_logging():
    logging.disable(logging.WARNING)
    yield
    logging.disable(logging.NOTSET)


def test_schedules_of_loss_duplication_and_restores_keep_the_invariants():
    assert sum(run_schedule(seed, as_deployed=seed == 0) for seed in range(40)) > 200


@pytest.mark.parametrize("violation", INJECTED_FAULTS)
def test_schedules_detect_an_injected_fault(violation):
    assert count_schedules_until_detected(violation)


def test_mutated_messages_crash_neither_side():
    outcomes = fuzz_decoders(2000, seed=1)
    assert not outcomes[CRASHED]
    assert min(outcomes[outcome] for outcome in ("answered", "decoded", "decoded, with signals", "rejected")) > 30


def test_mutations_detect_a_decoder_that_raises_another_error(monkeypatch):
    monkeypatch.setattr(codecs, "MessageError", RuntimeError)
    assert fuzz_decoders(200)[CRASHED]
