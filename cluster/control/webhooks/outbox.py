"""What one webhook has been told, what it is still owed, and when each notice is tried again."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta

from cluster.common.units import Instant
from cluster.config.schema import WebhookConfig
from cluster.control.webhooks.notices import OLD_AFTER, Marks, Notice, decide
from cluster.control.webhooks.scene import Scene

MOST_WAITING = 1000

_MOST_AT_ONCE = 100
_PAUSES_S = (5, 30, 120, 600, 1800, 3600, 7200, 14_400, 28_800)


@dataclass(frozen=True)
class Waiting:
    notice: Notice
    try_at: Instant
    attempts: int = 0


@dataclass
class Outbox:
    marks: Marks | None = None
    waiting: dict[str, Waiting] = field(default_factory=dict)
    """By id, oldest first."""
    given_up: int = 0
    """Counted until a day has passed without another."""
    given_up_at: Instant | None = None

    def copy(self) -> "Outbox":
        return Outbox(self.marks, dict(self.waiting), self.given_up, self.given_up_at)

    def look(self, webhook: WebhookConfig, scene: Scene) -> None:
        now = scene.now
        if self.given_up_at and now - self.given_up_at >= OLD_AFTER:
            self.given_up, self.given_up_at = 0, None
        for old in [each.notice for each in self.waiting.values() if now - each.notice.at >= OLD_AFTER]:
            self._give_up(old, now)
        self.marks, notices = decide(webhook, self.marks, scene, min(_MOST_AT_ONCE, MOST_WAITING - len(self.waiting)))
        self.waiting |= {notice.id: Waiting(notice, now) for notice in notices}

    def due(self, now: datetime) -> list[Notice]:
        """First attempts first, so that notices which the receiver keeps refusing hold up no others."""
        due = (each for each in self.waiting.values() if each.try_at <= now)
        return [each.notice for each in sorted(due, key=lambda each: each.attempts)]

    def delivered(self, notice: Notice) -> None:
        self.waiting.pop(notice.id, None)

    def failed(self, notice: Notice, now: datetime) -> None:
        if not (waiting := self.waiting.get(notice.id)):
            return
        if waiting.attempts >= len(_PAUSES_S):
            self._give_up(notice, now)
        else:
            pause = timedelta(seconds=_PAUSES_S[waiting.attempts])
            self.waiting[notice.id] = Waiting(notice, now + pause, waiting.attempts + 1)

    def _give_up(self, notice: Notice, now: datetime) -> None:
        del self.waiting[notice.id]
        self.given_up, self.given_up_at = self.given_up + 1, now
