"""The fields of server certificates that announce the retirement of a fleet's server keys.

1. The operator retires all server keys that were certified before a cutoff time.
2. Each later certificate has the cutoff in its subject. Only the authority can sign one, so a stolen server key cannot
   forge it, and a station receives the cutoff in any handshake with a real server.
3. A station stores the latest cutoff that it has received, and rejects certificates issued before it.

Only the coordinator's clock is used. A restored coordinator may have no record of a retirement, but it generates a new
key at each start, which is later than the cutoff.
"""

import re

CERTIFICATE_BACKDATE_S = 86_400  # a server certificate's validity starts this long before it is issued


def format_authority_name(fleet: str) -> str:
    return f"fedgame {fleet}"


def format_retirement_marker(retired_before_s: int) -> str:
    """Return the organizational unit for a server certificate's subject."""
    return f"retired before {retired_before_s}"


def parse_retirement_marker(organizational_unit: str) -> int:
    """Return the cutoff time in `organizational_unit`, or 0 if it is not a retirement marker."""
    match = re.fullmatch(r"retired before (\d+)", organizational_unit)
    return int(match[1]) if match else 0
