"""The station's identity in its fleet: its key and membership, and its requests to the enrollment listener.

`protocol.crypto` is imported lazily: `cryptography` takes 11 MB, and daily rounds do not need it.
"""

import hashlib
import logging
import ssl
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from fedgame_edge.protocol import enrollment
from fedgame_edge.protocol.enrollment import Invite
from fedgame_edge.schema.enrollment import Action, EnrollmentChallenge, EnrollmentResponse, Membership, StoredMembership
from fedgame_edge.schema.messages import Offer
from fedgame_edge.storage.membership import REJOIN_REMEDY, MembershipFiles
from fedgame_edge.transport.cancellation import run_cancellable
from fedgame_edge.transport.enrollment_client import EnrollmentClient
from fedgame_edge.transport.tls import RetiredKeyChecker, create_broker_context
from fedgame_edge.util.atomic_files import write_private_file
from fedgame_edge.util.errors import InputError, LinkError, RefusedError, StorageError
from fedgame_edge.util.retry import describe_error

log = logging.getLogger(__name__)

_OTHER_FLEET_MESSAGE = (
    "this station is {name!r} in fleet {fleet}, but the invite is for another fleet. To change fleets, run "
    "`leave` with `force` and then `join` again. That deletes only this gateway's key: its history, forecaster and "
    "settings stay, the invite remains valid, and the first fleet keeps {name!r} until its operator revokes it"
)


class Identity:
    def __init__(
        self,
        directory: Path,
        timeout_s: float = 30,
        count_bytes: Callable[[int], None] = lambda _: None,
        is_cancelled: Callable[[], bool] = lambda: False,
    ) -> None:
        self._files = MembershipFiles(directory)
        self._timeout_s = timeout_s
        self._count_bytes = count_bytes
        self._is_cancelled = is_cancelled

    def read_membership(self) -> StoredMembership | None:
        return self._files.read_membership()

    def require_membership(self) -> StoredMembership:
        return self._files.require_membership()

    def get_station_id(self) -> str:
        return self.require_membership().membership.station_id

    def derive_training_seed(self) -> int:
        """Return a secret seed. A coordinator that knew each step's samples could infer more from an upload."""
        return int.from_bytes(hashlib.sha256(b"training " + self._read_key_pem(self._files.key_path)).digest()[:8])

    def join_fleet(self, invite: Invite, has_timezone: bool) -> Membership:
        """Enroll with `invite`. Idempotent: the coordinator returns the same membership for the same key.

        A new invite from the same fleet generates a new key. So a state directory that was copied to another gateway
        shares no key with the original.
        """
        invite_hash = enrollment.compute_key_pin(invite.pin + invite.token)
        current = self._files.read_membership_if_valid()
        used_invites = [*current.previous_invite_hashes, current.invite] if current else []
        if current and invite_hash in used_invites:
            return current.membership

        client = self._create_client(invite.host, invite.port, enrollment.derive_fleet_id(invite.pin))
        authority = run_cancellable(self._is_cancelled, partial(client.fetch_authority, invite.pin))
        if current and current.membership.fleet != enrollment.derive_fleet_id(invite.pin):
            raise InputError(_OTHER_FLEET_MESSAGE.format(name=current.membership.name, fleet=current.membership.fleet))
        # Store the key before using it: if the response is lost, only this key can use the invite again.
        pending_key_path = self._files.get_pending_key_path(invite_hash)
        is_first_attempt = not pending_key_path.exists()
        if is_first_attempt:
            write_private_file(pending_key_path, self._get_enrollment_key())
        try:
            request = partial(
                client.send_request, authority, partial(self._sign_payload, pending_key_path), "join", invite.token
            )
            response = run_cancellable(self._is_cancelled, partial(request, has_timezone))
        except RefusedError:
            if is_first_attempt:
                pending_key_path.unlink()
            raise
        membership = self._verify_membership(response, authority)
        now_s, retired_s = time.time(), client.retired_keys.retired_before_s
        stored = StoredMembership(invite.host, invite.port, membership, now_s, invite_hash, used_invites, retired_s)
        self._files.commit_pending_key(pending_key_path, stored)
        _log_membership_change(current, membership)
        return membership

    def renew_membership(self) -> Membership:
        current = self.require_membership()
        response = run_cancellable(self._is_cancelled, lambda: self._send_request(current, "renew"))
        membership = self._verify_membership(response, current.membership.authority)
        self._files.write_membership(replace(current, membership=membership, renewed_s=time.time()))
        return membership

    def fetch_challenge(self) -> EnrollmentChallenge:
        current = self.require_membership()
        client = self._create_client(current.host, current.port, current.membership.fleet)
        return client.fetch_challenge(current.membership.authority)

    def leave_fleet(self) -> None:
        self._send_request(self.require_membership(), "leave")
        self.delete_membership()

    def delete_membership(self) -> None:
        self._files.delete_files()

    def create_broker_context(self) -> ssl.SSLContext:
        membership = self.require_membership().membership
        broker, certificate_path, key_path = membership.broker, self._files.certificate_path, self._files.key_path
        is_clock_set = time.time() >= membership.issued_s
        try:
            context = create_broker_context(broker, membership.authority, certificate_path, key_path, is_clock_set)
        except OSError as error:  # a LinkError triggers a renewal, which rewrites the certificate
            raise LinkError(f"cannot load {certificate_path}: {describe_error(error)}") from error
        checker = self._load_retired_keys(membership.fleet)
        return checker.attach_to_context(context, broker.system_trust or bool(broker.authority))

    def is_signed(self, offer: Offer) -> bool:
        from fedgame_edge.protocol import crypto

        authority = crypto.load_certificate(self.require_membership().membership.authority)
        public_key = crypto.encode_public_key_der(authority)
        return crypto.is_signature_valid(public_key, offer.get_signed_payload(), offer.signature)

    def _read_key_pem(self, key_path: Path) -> bytes:
        """Return empty bytes if `key_path` is unreadable. Signing and TLS report that error."""
        try:
            return key_path.read_bytes()
        except OSError:
            return b""

    def _sign_payload(self, key_path: Path, payload: bytes) -> tuple[bytes, bytes]:
        from fedgame_edge.protocol import crypto

        try:
            key = crypto.load_private_key(self._read_key_pem(key_path))
        except ValueError as error:
            raise StorageError(f"cannot read {key_path}: {REJOIN_REMEDY}") from error
        return crypto.encode_public_key_der(key), crypto.sign_payload(key, payload)

    def _verify_membership(self, response: EnrollmentResponse, authority: str) -> Membership:
        """Reject a response that changes the authority, since a stolen server key could have sent it."""
        from fedgame_edge.protocol import crypto

        membership = response.membership
        if membership is None:
            raise LinkError("the coordinator's response contains no membership")
        membership.broker.reject_plaintext()
        trusted_key = crypto.encode_public_key_der(crypto.load_certificate(authority))
        try:
            certificate = crypto.load_certificate(membership.authority)
            is_trusted = crypto.is_self_signed(certificate) and crypto.encode_public_key_der(certificate) == trusted_key
        except ValueError:
            is_trusted = False
        if not is_trusted or membership.fleet != enrollment.derive_fleet_id(enrollment.compute_key_pin(trusted_key)):
            raise LinkError("the response names another fleet's authority, so it comes from an impostor")
        return replace(membership, authority=crypto.encode_certificate_pem(certificate))  # drops appended certificates

    def _get_enrollment_key(self) -> bytes:
        """Return a new key, or one that the first release stored for a `join` whose response was lost."""
        from fedgame_edge.protocol import crypto

        has_joined = self._files.record_path.exists() or self._files.certificate_path.exists()
        if self._files.key_path.exists() and not has_joined:
            return self._files.key_path.read_bytes()
        return crypto.encode_private_key_pem(crypto.generate_private_key())

    def _create_client(self, host: str, port: int, fleet: str) -> EnrollmentClient:
        return EnrollmentClient(host, port, self._timeout_s, self._count_bytes, self._load_retired_keys(fleet))

    def _load_retired_keys(self, fleet: str) -> RetiredKeyChecker:
        stored = self._files.read_membership_if_valid()
        before_s = stored.retired_before_s if stored and stored.membership.fleet == fleet else 0
        return RetiredKeyChecker(fleet, before_s, partial(self._files.record_key_retirement, fleet))

    def _send_request(self, current: StoredMembership, action: Action) -> EnrollmentResponse:
        membership = current.membership
        client = self._create_client(current.host, current.port, membership.fleet)
        sign_payload = partial(self._sign_payload, self._files.key_path)
        return client.send_request(membership.authority, sign_payload, action, membership.voucher)


def _log_membership_change(previous: StoredMembership | None, membership: Membership) -> None:
    if previous and previous.membership.name == membership.name:
        log.info("this gateway is now %r, with its history and head; the previous key is revoked", membership.name)
    elif previous:
        log.warning(
            "this station is now %r, with the history and head that it had. %r stays in the fleet until it is revoked",
            membership.name,
            previous.membership.name,
        )
    elif membership.replaced_days:
        log.warning(
            "%r had %d days of load on its last gateway, and the coordinator holds none of it. If that history is not "
            "here yet, run `fedgame-edge backup FILE` there and `fedgame-edge restore FILE` here. "
            "If that gateway is lost, `import` the meter's files",
            membership.name,
            membership.replaced_days,
        )
