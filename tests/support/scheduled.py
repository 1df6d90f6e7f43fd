"""Shows a test what the pipeline tells the scheduler."""

from serve_app.scheduler.pool import Pool


def record_scheduled(monkeypatch):
    """Returns a list that gets each request as it enters a pool, at the gateway that holds its replica."""
    requests, enter = [], Pool.enter

    def record_and_enter(pool, request, *arguments, **keywords):
        if request.key:  # Slotbook's own checks have none.
            requests.append(request)
        return enter(pool, request, *arguments, **keywords)

    monkeypatch.setattr(Pool, "enter", record_and_enter)
    return requests
