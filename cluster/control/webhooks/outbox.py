"""Keeps what one webhook has been told, the notices that it is still owed, and when each is to be tried again."""

from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from cluster.common.units import Instant
from cluster.config.schema import WebhookConfig
from cluster.control.webhooks.notices import MAX_NOTICE_AGE, Marks, Notice, due_notices
from cluster.control.webhooks.snapshot import WebhookSnapshot

MAX_WAITING = 1000

_MAX_NEW_PER_TICK = 100
_RETRY_DELAYS_S = (5, 30, 120, 600, 1800, 3600, 7200, 14_400, 28_800)
_LONGEST_PAUSE = timedelta(hours=1)


@dataclass(frozen=True)
class PendingNotice:
    """A notice that has not been delivered, with the time of its next attempt."""

    notice: Notice
    try_at: Instant
    attempts: int = 0


@dataclass
class Outbox:
    """The delivery state of one webhook. It is saved between starts by field name."""

    marks: Marks | None = None
    """What the webhook has been told so far, or None if it is new."""
    waiting: dict[str, PendingNotice] = field(default_factory=dict)
    """The undelivered notices by their ids, oldest first."""
    given_up: int = 0
    """Counts the notices that were given up. It is reset once a day has passed without another."""
    given_up_at: Instant | None = None
    paused_until: Instant | None = None
    """The receiver has asked, by `Retry-After`, to be sent nothing before this time."""

    def copy(self) -> "Outbox":
        return replace(self, waiting=dict(self.waiting))

    def refresh(self, webhook: WebhookConfig, snapshot: WebhookSnapshot) -> None:
        """Gives up the notices that are too old, and adds those that have become due."""
        now = snapshot.now
        if self.given_up_at and now - self.given_up_at >= MAX_NOTICE_AGE:
            self.given_up, self.given_up_at = 0, None
        for old in [each.notice for each in self.waiting.values() if now - each.notice.at >= MAX_NOTICE_AGE]:
            self._give_up(old, now)
        limit = min(_MAX_NEW_PER_TICK, MAX_WAITING - len(self.waiting))
        self.marks, notices = due_notices(webhook, self.marks, snapshot, limit)
        self.waiting |= {notice.id: PendingNotice(notice, now) for notice in notices}

    def due(self, now: datetime) -> list[Notice]:
        """Returns the notices to send now. New ones come first, so that one which is always refused holds up none."""
        if self.paused_until and now < self.paused_until:
            return []
        due = (each for each in self.waiting.values() if each.try_at <= now)
        return [each.notice for each in sorted(due, key=lambda each: each.attempts)]

    def delivered(self, notice: Notice) -> None:
        self.waiting.pop(notice.id, None)

    def failed(self, notice: Notice, now: datetime, retry_at: datetime | None = None) -> None:
        """Schedules the notice's next attempt, or gives it up after the last. `retry_at` holds back all notices."""
        self.paused_until = retry_at and min(retry_at, now + _LONGEST_PAUSE)
        if not (waiting := self.waiting.get(notice.id)):
            return
        if waiting.attempts >= len(_RETRY_DELAYS_S):
            self._give_up(notice, now)
        else:
            delay = timedelta(seconds=_RETRY_DELAYS_S[waiting.attempts])
            self.waiting[notice.id] = PendingNotice(notice, now + delay, waiting.attempts + 1)

    def _give_up(self, notice: Notice, now: datetime) -> None:
        del self.waiting[notice.id]
        self.given_up, self.given_up_at = self.given_up + 1, now
