"""Turns the answers of LiteLLM's /team/list and /key/list into tenants and keys. Both store a key's plain SHA-256."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from decimal import Decimal

from cluster.common.text import one_line
from cluster.litellm.config import usable_name
from cluster.litellm.files import Notes, Table, as_amount, as_items, as_number, as_table, refusal
from cluster.protocol.callers import sha256

_CONSOLE_TEAM = "litellm-dashboard"
"""The keys of this team are sign-ins to LiteLLM's own console."""
_NO_OWNER = "litellm"
_ALL_MODELS = {"*", "all-proxy-models", "all-team-models"}
_RATES = {"rpm_limit": "requests_per_minute", "tpm_limit": "tokens_per_minute", "max_parallel_requests": "concurrency"}
_NAMED_PERIODS = {"hourly": "1h", "daily": "1d", "weekly": "1w", "monthly": "1mo"}
_IN_30_DAYS: dict[str, Decimal | int] = {"s": 2_592_000, "m": 43_200, "h": 720, "d": 30, "w": Decimal(30) / 7, "mo": 1}
_MODEL_ROUTES = re.compile(r"llm_api_routes|openai_routes|completions|embeddings|responses|messages|rerank")
_NOT_CARRIED = (
    *("soft_budget", "budget_limits", "model_max_budget", "tpd_limit", "aliases", "litellm_model_table", "policies"),
    *("router_settings", "budget_fallbacks", "access_group_ids", "organization_id", "project_id", "auto_rotate"),
)
_NOT_CARRIED_METADATA = ("model_rpm_limit", "model_tpm_limit", "guardrails", "logging", "team_member_budget_id")
_LEFT_OUT = {
    "blocked": "left out, since it is blocked",
    "expired": "left out, since it has expired",
    "no_models": "left out, since none of its models is served here. For an access group, give config.yaml too",
    "no_tenant": "left out with its team",
    "revoked": "revoked here, since it is now blocked",
}


class KeyConverter:
    def __init__(self, access_groups: Mapping[str, Sequence[str]], notes: Notes) -> None:
        self._access_groups, self._notes = access_groups, notes
        self._teams: dict[str, Table] = {}
        self._keys: dict[str, Table] = {}
        self._totals: dict[str, int] = {}
        """LiteLLM's pages say how many teams and keys there are in all."""
        self._names: dict[str, str] = {}
        """Maps the id of each team, and of each user who has a key of no team, to its tenant."""
        self.tenants: dict[str, Table] = {}
        self.keys: list[Table] = []

    def read(self, file: str, answer: object) -> None:
        page = {"teams": answer} if isinstance(answer, list) else as_table(answer)
        teams, keys = as_items(page.get("teams")), as_items(page.get("keys"))
        if any(isinstance(key, str) for key in keys):
            raise refusal(f"{file} has only the keys' hashes. Ask LiteLLM for /key/list?return_full_object=true.")
        if not page.keys() & {"teams", "keys"} or not all(as_table(team).get("team_id") for team in teams):
            raise refusal(f"{file} is not an answer of LiteLLM's /team/list or /key/list.")
        for kind, total in (("teams", page.get("total")), ("keys", page.get("total_count"))):
            if isinstance(total, int):
                self._totals[kind] = max(total, self._totals.get(kind, 0))
        self._teams |= {str(team["team_id"]): as_table(team) for team in teams}
        for key in map(as_table, (*keys, *(key for team in teams for key in as_items(team.get("keys"))))):
            if not (token := str(key.get("token", ""))):
                self._notes.add(_label(key), "left out, since the file lacks its hash")
            elif key.get("team_id") != _CONSOLE_TEAM:
                digest = sha256(token) if token.startswith("sk-") else token.lower()
                earlier = self._keys.get(digest, {})
                self._keys[digest] = (
                    earlier | key | {"token": digest, "blocked": earlier.get("blocked") or key.get("blocked")}
                )

    def convert(self) -> None:
        for kind, found in (("teams", self._teams), ("keys", self._keys)):
            if len(found) < self._totals.get(kind, 0):
                self._notes.add(kind, f"the files have {len(found)} of {self._totals[kind]}. Give every page")
        try:
            for team_id, team in _oldest_first(self._teams):
                if team_id != _CONSOLE_TEAM:
                    self._add_tenant(team_id, label := str(team.get("team_alias") or team_id), team)
            for _, key in _oldest_first(self._keys):
                self._add_key(label := _label(key), key)
        except ValueError as error:
            raise refusal(f"Nothing was imported. Mend {one_line(label)}: {error}.") from None

    def count(self, items: Iterable[Table], outcomes: Iterable[str]) -> Counter[str]:
        """Counts what became of tenants or keys, each the first time that it was sent, and notes what was left out."""
        firsts: dict[object, str] = {}
        for item, outcome in zip(items, outcomes, strict=True):
            if (first := firsts.setdefault(item.get("sha256", item["name"]), outcome)) in _LEFT_OUT:
                self._notes.add(item["name"], _LEFT_OUT[first])
        return Counter(firsts.values())

    def _add_tenant(self, owner_id: str, label: str, owner: Table) -> None:
        name = _tenant_name(label) or _tenant_name(owner_id) or _NO_OWNER
        if name in self._names.values():
            name = f"{name[:55]}-{sha256(owner_id)[:8]}"
        self._names[owner_id] = name
        if name != label:
            self._notes.add(label, f"its tenant is named {name}")
        if _is_blocked(owner):
            return self._notes.add(label, "left out with its keys, since it is blocked")
        self.tenants[name] = {"name": name, "models": self._models(owner), **self._budget(label, owner, is_key=False)}
        if any(rate in owner for rate in _RATES):
            self._notes.add(label, "its rate limits now apply to each of its keys, and not to all of them together")
        return self._note_the_rest(label, owner)

    def _add_key(self, label: str, key: Table) -> None:
        key = as_table(key.get("litellm_budget_table")) | key
        routes = " ".join(map(str, as_items(key.get("allowed_routes"))))
        if not re.fullmatch("[0-9a-f]{64}", key["token"]):
            return self._notes.add(label, "left out, since it is not stored as a SHA-256. Make a new key for it")
        if routes and not _MODEL_ROUTES.search(routes):
            return self._notes.add(label, "left out, since it may not use models")
        if not (owner_id := key.get("team_id")):  # Tenants see nothing of each other, and nor did LiteLLM's users.
            owner_id, owner = f"user {key.get('user_id')}", as_table(key.get("user"))
            if owner_id not in self._names:
                self._add_tenant(owner_id, str(owner.get("user_email") or key.get("user_id") or _NO_OWNER), owner)
        elif not (owner := self._teams.get(str(owner_id), {})):
            return self._notes.add(label, "left out, since its team is in none of the files. Give /team/list too")
        rates, member = _rates(key, owner), self._member(key.get("user_id"), owner)
        tags = [one_line(tag) for one in (key, owner) for tag in as_items(as_table(one.get("metadata")).get("tags"))]
        self.keys.append(
            {
                "tenant": self._names[str(owner_id)],
                "sha256": key["token"],
                "name": one_line(label)[:64],
                "member": member,
                "blocked": _is_blocked(key) or _is_blocked(owner) or 0 in rates.values(),
                "expires_at": _instant(key["expires"]) if key.get("expires") else None,
                "models": self._models(key),
                "tags": self._first(label, "tags", ",".join(tags).split(","), 10) if tags else None,
                **{name: rate for name, rate in rates.items() if rate},
                **self._budget(label, key, is_key=True),
            }
        )
        return self._note_the_rest(label, key)

    def _member(self, user_id: object, team: Table) -> Table | None:
        """Returns the terms of the team's member who has a key. A key of nobody's is the team's own."""
        listed, memberships = (
            next((one for one in map(as_table, as_items(team.get(name))) if one.get("user_id") == user_id), {})
            for name in ("members_with_roles", "team_memberships")
        )
        if not (user_id and listed):
            return None
        name = re.sub(r"[^\w.@+'#=-]+", "-", str(listed.get("user_email") or user_id)).strip(".@+'#=-")[:128]
        terms = as_table(memberships.get("litellm_budget_table")) | {"spend": memberships.get("spend", 0)}
        return {
            "member": name,
            "role": "admin" if listed.get("role") == "admin" else "member",
            "models": self._models({"models": terms.get("allowed_models")}),
            **{rate: max(1, limit) for rate, limit in _rates(terms).items()},
            **self._budget(name, as_table(terms), is_key=True),
        }

    def _models(self, owner: Table) -> list[str] | None:
        listed = list(map(str, as_items(owner.get("models"))))
        if not listed or _ALL_MODELS.intersection(listed):
            return None
        names = (usable_name(name) for one in listed for name in self._access_groups.get(one, [one]))
        return self._first(_label(owner), "models", names, 100)

    def _first(self, label: str, what: str, items: Iterable[str], most: int) -> list[str]:
        if len(distinct := list(dict.fromkeys(items))) > most:
            self._notes.add(label, f"only its first {most} {what} are carried over")
        return distinct[:most]

    def _budget(self, label: str, owner: Table, *, is_key: bool) -> Table:
        if "max_budget" not in owner:
            return {}
        budget = as_number(owner["max_budget"], "max_budget")
        if not (period := str(owner.get("budget_duration", "")).strip().lower()):
            left = as_amount(max(budget - as_number(owner.get("spend", 0), "spend"), Decimal(0)))
            becomes = "its budget for each month" if is_key else "its credit"
            self._notes.add(label, f"its budget never reset, and what was left of it is now {becomes}")
            return {"monthly_budget" if is_key else "credit": left}
        if not (found := re.fullmatch(r"([1-9]\d*)(mo|[smhdw])", _NAMED_PERIODS.get(period, period))):
            raise ValueError("its budget_duration should be one such as 30d or 1mo")
        if (monthly := budget * _IN_30_DAYS[found[2]] / int(found[1])) != budget:
            self._notes.add(label, f"its budget was for {period}, and is now as much for 30 days, in each month")
        return {"monthly_budget": as_amount(min(monthly, Decimal(999_999_999)))}

    def _note_the_rest(self, label: str, owner: Table) -> None:
        metadata = as_table(owner.get("metadata"))
        for name in (*filter(owner.get, _NOT_CARRIED), *filter(metadata.get, _NOT_CARRIED_METADATA)):
            self._notes.add(label, f"{name} is not carried over")


def _oldest_first(by_id: Mapping[str, Table]) -> list[tuple[str, Table]]:
    """The oldest of two teams with one alias keeps that, so that a later import finds the same tenants."""
    return sorted(by_id.items(), key=lambda item: (str(item[1].get("created_at")), item[0]))


def _label(owner: Table) -> str:
    """LiteLLM's own `key_name` has the end of the secret, so a key with no alias goes by the start of its hash."""
    if "token" not in owner:
        return str(owner.get("key_alias") or owner.get("team_alias") or owner.get("team_id") or "a key")
    return str(owner.get("key_alias") or f"key {owner['token'][:8]}")


def _rates(*owners: Table) -> dict[str, int]:
    """Returns the lowest of each rate limit that any of them has."""
    found = {
        ours: [as_number(one[theirs], theirs) for one in owners if theirs in one] for theirs, ours in _RATES.items()
    }
    return {name: int(min(limits)) for name, limits in found.items() if limits}


def _is_blocked(owner: Table) -> bool:
    return bool(owner.get("blocked") or owner.get("deleted_at"))


def _tenant_name(label: str) -> str:
    return re.sub(r"[^\w.@-]+", "-", usable_name(label)).strip("_.@-")[:64]


def _instant(text: object) -> str:
    """LiteLLM takes a time with no offset for UTC. The API takes only times between these two years."""
    at = datetime.fromisoformat(str(text))
    earliest, latest = (datetime(year, 1, 1, tzinfo=UTC) for year in (2001, 8999))
    return max(earliest, min(at.replace(tzinfo=at.tzinfo or UTC), latest)).isoformat()
