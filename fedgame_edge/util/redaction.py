"""Removes passwords, tokens and invites from text that is shown or logged."""

import re

# Each pattern matches a prefix that stays, as group 1, and then the secret. Lengths are bounded, so time is linear.
_SECRET_PATTERNS = (
    # A URL's password may contain any character, so it ends at the line's last @. A path collapses // to /.
    r"(\w:/+[^\s/:]{0,256}:)\S.{0,1024}(?=@)",
    r"(:(?!/))\S{1,1024}(?=@)",  # a login with no scheme
    # A URL that was split or truncated within its password: what follows the colon is no port.
    r"(\w://[^\s/:@\[]{0,256}:)(?!\d{1,5}(?!\w)|PORT\b)[^\s@'\"]{1,1024}(?![^\s'\"])",
    r"(?i)([?&][\w-]{0,32}(?:pass|password|secret|token|api_?key)=)[^\s&'\"]+",
    r"(\d/)[A-Za-z2-7]{48,}",  # an invite, even with a few characters missing
)


def redact_secrets(text: str) -> str:
    for pattern in _SECRET_PATTERNS:
        text = re.sub(pattern, r"\1***", text)
    return text
