"""The delays between retries."""

from fedgame_edge.util.retry import Backoff


def test_backoff_doubles_with_jitter_up_to_its_limit():
    backoff = Backoff(max_delay_s=8)
    pauses_s = [backoff.draw_delay_s() for _ in range(50)]
    assert pauses_s[0] <= 1 and all(4 <= pause_s <= 8 for pause_s in pauses_s[3:]) and len(set(pauses_s)) == 50
