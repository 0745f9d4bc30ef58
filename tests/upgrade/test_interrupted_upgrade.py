"""Two crash scenarios of the fault benchmark: one upgrade, and the checkpoint of the write-ahead log."""

from tests.support import storage_crash_scenarios, upgrade_crash_scenarios
from tests.support.crash_injection import run_crash_scenarios


def test_upgrade_survives_a_crash_at_any_fsync(compiler):
    results = run_crash_scenarios(upgrade_crash_scenarios, only=upgrade_crash_scenarios.LARGEST_SCENARIO)
    assert results.violations == [] and results.state_counts[upgrade_crash_scenarios.LARGEST_SCENARIO] > 20


def test_log_checkpoint_survives_a_crash_at_any_fsync(compiler):
    results = run_crash_scenarios(storage_crash_scenarios, only="the hourly log checkpoint")
    assert results.violations == [] and results.state_counts["the hourly log checkpoint"] > 20
    assert run_crash_scenarios(storage_crash_scenarios, control="the log is truncated before the commit").violations
