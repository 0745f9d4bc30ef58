"""Obtains the model package that the coordinator offers: from the station's store, from the wheel, or in chunks.

1. The latest response's offer replaces any earlier one. A response without an offer ends a download.
2. An offer that the site has not allowed is DECLINED: it is stored, and none of it is fetched. It becomes ACCEPTED when
   the site allows it, or when an upgrade installs a release that ships it.
3. A download that stalls, or has used its share of the monthly byte budget, is POSTPONED until the next session.
   Each chunk is stored when it arrives, so none is transferred twice.
4. A package that fails a check is rejected, and later offers of it are ignored.
5. If the coordinator no longer has the package from the station's membership, the station keeps its current package.
   The response to its first upload then brings a valid offer.
"""

import calendar
import hashlib
import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Enum, auto

from fedgame_edge.federation import consent
from fedgame_edge.federation.channel import ROUND_BYTES, MessageChannel
from fedgame_edge.federation.enrollment import Identity
from fedgame_edge.model.onnx_session import Model
from fedgame_edge.model.package import SHIPPED_PACKAGE_DIRECTORY, Package
from fedgame_edge.protocol.messages import Message
from fedgame_edge.schema.messages import CHUNK_BYTES, Chunk, Fetch, Offer
from fedgame_edge.storage.models import PackageStore
from fedgame_edge.storage.settings import SettingsStore
from fedgame_edge.util.errors import FedgameError, InputError, LinkError, RefusedError

log = logging.getLogger(__name__)


class OfferState(Enum):
    NONE = auto()
    DECLINED = auto()
    ACCEPTED = auto()
    POSTPONED = auto()


def can_fetch_chunk(spent_bytes: int, monthly_bytes: int, now_s: float) -> bool:
    """Reserve one round for each remaining day of the month, up to half of `monthly_bytes`."""
    today = time.gmtime(now_s)
    _, days_in_month = calendar.monthrange(today.tm_year, today.tm_mon)
    days_left = days_in_month - today.tm_mday + 1
    reserved_bytes = min(days_left * ROUND_BYTES, monthly_bytes // 2)
    return spent_bytes + CHUNK_BYTES + reserved_bytes <= monthly_bytes


@dataclass
class PackageDownloader:
    """One instance per session. It modifies `channel.record`, which the session stores."""

    settings: SettingsStore
    packages: PackageStore
    identity: Identity
    channel: MessageChannel
    release_caches: Callable[[], AbstractContextManager[None]]

    def __post_init__(self) -> None:
        self._profile = self.settings.get_profile()
        self._record = self.channel.record
        self._postponed_offer: Offer | None = None
        self.error: FedgameError | None = None  # the error that interrupted the download
        if not self.has_package():
            initial_offer = self.identity.require_membership().membership.offer
            self._record.pending_offer = self._record.pending_offer or initial_offer

    def has_package(self) -> bool:
        return self.packages.get_package(self.settings.read_settings().package) is not None

    def get_offer_state(self) -> OfferState:
        """Consent is read on each call, since another process may have changed it."""
        offer = self._record.pending_offer
        if offer is None:
            return OfferState.NONE
        if not consent.is_model_allowed(self.settings.read_settings(), offer):
            return OfferState.DECLINED
        return OfferState.POSTPONED if offer == self._postponed_offer else OfferState.ACCEPTED

    def get_offer(self) -> Offer | None:
        """Return the offer if the site allows it. No other may be fetched or run."""
        return None if self.get_offer_state() is OfferState.DECLINED else self._record.pending_offer

    def set_offer(self, offer: Offer | None) -> None:
        record = self._record
        if offer is None:
            record.refused_package, record.refused_reason, record.refused_code = b"", "", ""
        is_new = offer != record.pending_offer
        record.pending_offer = offer if offer and offer.sha256 != record.refused_package else None
        if offer and is_new and self.get_offer_state() is OfferState.DECLINED:
            log.warning("%s", consent.create_declined_notice(offer))

    def clear_offer(self) -> None:
        self._record.pending_offer = None
        self._record.set_problem(None)
        self.packages.delete_chunks()

    def can_progress(self) -> bool:
        offer = self.get_offer()
        return offer is not None and (
            self._can_fetch() or self._get_next_fetch(offer) is None or self._find_local_package(offer) is not None
        )

    def describe_problem(self, error_type: type[FedgameError]) -> FedgameError | None:
        """Return an `error_type` that reports the progress of a postponed download, if there is one."""
        offer = self._record.pending_offer
        if offer is None or offer != self._postponed_offer:
            return None
        fraction = self.packages.count_chunk_bytes(offer.package) / offer.size
        cause = self.error or "the rest is postponed by the monthly byte budget"
        return error_type(
            f"{fraction:.0%} of model package {offer.package.hex()[:12]} is fetched: {cause}",
            code="download_interrupted" if self.error else "download_over_budget",
        )

    def obtain_package(self, fallback: Package) -> Package | None:
        """Return the offered package, or `fallback` if it is rejected or gone, or None if its download is postponed."""
        offer = self._record.pending_offer
        assert offer
        try:
            package = self._find_local_package(offer) or self._download_package(offer)
            if package is None:
                if self.error and self.error.code == "package_not_found" and not self.has_package():
                    self.error = None
                    return fallback
                self._postponed_offer = offer
                return None
            try:
                consent.check_upload_scope(self.settings.read_settings(), package.manifest, InputError)
            except InputError:
                self.packages.save_package(package)  # so that no second download is needed if the site allows it
                raise
        except InputError as error:
            self._record.refused_package = offer.sha256
            self._record.refused_reason = f"model package {offer.package.hex()[:12]} was refused: {error}"
            self._record.refused_code = error.code
            log.error("%s", self._record.refused_reason)
            return fallback
        return package

    def install_package(self, package: Package) -> None:
        self.packages.save_package(package)
        self.settings.update_settings(package=package.id, interval_s=package.manifest.interval_s)

    def _find_local_package(self, offer: Offer) -> Package | None:
        if stored := self.packages.get_package(offer.package):
            return stored
        for path in SHIPPED_PACKAGE_DIRECTORY.rglob("*.fgm"):
            if path.stat().st_size == offer.size:
                shipped = Package(path.read_bytes())
                if shipped.sha256 == offer.sha256:
                    return shipped
        return None

    def _download_package(self, offer: Offer) -> Package | None:
        if not self.can_progress():
            return None
        if not self.identity.is_signed(offer):
            raise InputError("the fleet's authority did not sign it", code="package_not_signed")
        try:
            self._fetch_chunks(offer)
        except (LinkError, RefusedError) as error:
            self.error = error
            self.channel.disconnect()
        if self._get_next_fetch(offer) is not None:
            return None
        with self.release_caches():
            return _verify_package(self.packages.join_chunks(offer.package), offer)

    def _fetch_chunks(self, offer: Offer) -> None:
        def is_next_chunk(message: Message) -> bool:
            return isinstance(message, Chunk) and Fetch(message.package, message.offset) == self._get_next_fetch(offer)

        stop = self.channel.stop
        while self._can_fetch() and not stop.is_set() and (fetch := self._get_next_fetch(offer)):
            self.channel.send_message(fetch)
            chunk = self.channel.wait_for_message(is_next_chunk, self._profile.answer_timeout_s)
            if isinstance(chunk, Chunk):
                self.packages.add_chunk(chunk.package, chunk.offset, chunk.data)
            elif not stop.is_set():
                raise self.channel.create_timeout_error("the coordinator stopped sending it; the download will resume")

    def _get_next_fetch(self, offer: Offer) -> Fetch | None:
        offset = self.packages.count_chunk_bytes(offer.package)
        return Fetch(offer.package, offset) if offset < offer.size else None

    def _can_fetch(self) -> bool:
        return can_fetch_chunk(self.channel.get_spent_bytes(), self._profile.monthly_bytes, time.time())


def _verify_package(data: bytes, offer: Offer) -> Package:
    if hashlib.sha256(data).digest() != offer.sha256:
        raise InputError("its content is not what the authority signed", code="package_hash_mismatch")
    package = Package(data)
    if package.manifest.interval_s % 300:
        raise InputError("its interval is not a multiple of five minutes", code="invalid_package_interval")
    Model(package).validate_graphs()
    return package
