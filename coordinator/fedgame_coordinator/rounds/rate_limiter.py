"""A token bucket for each sender: BURST_TOKENS at once, and then one token every TOKEN_REFILL_S seconds."""

from typing import NamedTuple

BURST_TOKENS = 200
TOKEN_REFILL_S = 10


class TokenBucket(NamedTuple):
    tokens: float
    updated_s: float


class RateLimiter:
    def __init__(self) -> None:
        self._buckets: dict[str, TokenBucket] = {}

    def try_acquire_tokens(self, name: str, tokens: float, now_s: float) -> bool:
        """Take `tokens` from the bucket of `name`. Return False, and take none, if it has too few."""
        bucket = self._buckets.get(name, TokenBucket(BURST_TOKENS, now_s))
        refilled = max(0, now_s - bucket.updated_s) / TOKEN_REFILL_S
        available = min(BURST_TOKENS, bucket.tokens + refilled)
        is_allowed = available >= tokens
        if is_allowed:
            available -= tokens
        self._buckets[name] = TokenBucket(available, now_s)
        return is_allowed
