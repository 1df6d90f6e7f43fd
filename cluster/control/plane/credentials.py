"""Keeps the snapshot's keys, sign-ins and feeds in step with the ledger state, at a cost that follows what changed."""

from collections.abc import Mapping
from datetime import UTC, datetime

from cluster.control.common.accounts import TENANTS, Tenant
from cluster.control.common.service import ServiceContext
from cluster.control.feeds import FEEDS, feed_name, working_feed
from cluster.control.keys.decisions import outside_models, own_terms, tenant_terms
from cluster.control.keys.records import KEYS, Key, KeyIndex
from cluster.control.sign_ins import SIGN_INS, is_mapped
from cluster.ledger.state import LedgerState
from cluster.protocol.callers import OPERATOR, Caller, Keyring
from cluster.protocol.changes import ChangeLog

_EVER = datetime.min.replace(tzinfo=UTC)


class Credentials:
    """Writes the tables that a `Keyring` reads."""

    def __init__(self, context: ServiceContext, log: ChangeLog) -> None:
        self._context, self._state, self._log = context, context.state, log
        self._keys, self._tenants = self._state[KEYS].watch(), self._state[TENANTS].watch()
        self._feeds = self._state[FEEDS].watch()
        self.take_sign_ins_from(self._state)
        self._models: tuple[Mapping[str, str], frozenset[str]] = {}, frozenset()
        self._given: set[str] = set()
        self._sign_in_basis: object = None

    def take_sign_ins_from(self, state: LedgerState) -> None:
        self._sign_in_state, self._sign_ins = state, state[SIGN_INS].watch()

    def callers(self) -> Mapping[str, Caller]:
        """Returns the keys that work, by the SHA-256 of their secrets."""
        self.update()
        return Keyring(self._log.tables).by_secret

    def update(self) -> None:
        state, context = self._state, self._context
        keys, tenants = self._keys(), self._tenants()
        # A key has its parent's limits within it, and every list of models is published with its aliases resolved.
        affected = [*keys]
        if (models := (context.model_names, outside_models(context.models.values()))) != self._models:
            self._models = models
            affected += [key.id for key in state[KEYS].values() if key.models]
            tenants = {name: one for name, one in state[TENANTS].items() if one.models or one.keep_in_cluster} | tenants
        affected += [child for parent in affected for child in state[KeyIndex].children.get(parent, ())]
        for name in tenants:
            tenant = state[TENANTS].get(name)
            self._log.put("tenants", name, tenant and tenant_terms(tenant, *models))
        feeds = self._feeds()
        for key_id in dict.fromkeys(affected):
            if key := state[KEYS].get(key_id) or keys[key_id]:
                self._put_key(key)
                names = (feed_name(key.tenant or "", member) for member in (None, key.member))
                feeds |= {name: None for name in names if name in state[FEEDS] and name not in feeds}
        self._put_given_keys(keys)
        self._put_sign_ins(keys, tenants)
        for name, earlier in feeds.items():
            if (feed := state[FEEDS].get(name)) != earlier and earlier:
                self._log.put("feeds", earlier.sha256, None)
            if feed:  # The ledger itself refuses a feed whose key has expired, since no record marks that moment.
                self._log.put("feeds", feed.sha256, working_feed(state, name, _EVER) and name)

    def _put_key(self, key: Key) -> None:
        log = self._log
        if key.id in self._state[KEYS] and not (key.revoked_at or key.is_member):
            log.put("keys", key.id, Keyring.row_of(own_terms(self._state, key, self._models[0])))
            log.put("secrets", key.sha256, key.id)
        elif log.tables["secrets"].get(key.sha256) == key.id:
            log.put("secrets", key.sha256, None)
            log.put("keys", key.id, None)

    def _put_given_keys(self, changed: Mapping[str, Key | None]) -> None:
        """The operator's key from the start works even before it is recorded, as on a full disk."""
        boot, keys, log = self._context.boot, self._state[KEYS], self._log
        given = set(filter(None, (boot.local_sha256, boot.operator_sha256)))
        touched = (key for key_id, earlier in changed.items() if (key := keys.get(key_id) or earlier))
        if given == self._given and not any(key.sha256 in given for key in touched):
            return
        unrecorded = given - {key.sha256 for key in keys.values()}
        for secret in sorted(given | self._given):
            if secret in unrecorded or log.tables["secrets"].get(secret) == OPERATOR.key:
                log.put("secrets", secret, OPERATOR.key if secret in unrecorded else None)
        log.put("keys", OPERATOR.key, Keyring.row_of(OPERATOR) if unrecorded else None)
        self._given = given

    def _put_sign_ins(self, keys: Mapping[str, Key | None], tenants: Mapping[str, Tenant | None]) -> None:
        state, oidc, boot = self._sign_in_state, self._context.config.oidc, self._context.boot.id
        cookies = [*self._sign_ins()]
        if self._sign_in_basis != (oidc, boot) or (oidc and self._may_change_grants(keys, tenants)):
            self._sign_in_basis = oidc, boot
            cookies += state[SIGN_INS]
        for cookie in cookies:
            one = state[SIGN_INS].get(cookie)
            is_valid = one and one.boot in (None, boot) and is_mapped(state, one, oidc)
            self._log.put("sign_ins", cookie, (one.key, one.expires_at) if one and is_valid else None)

    def _may_change_grants(self, keys: Mapping[str, Key | None], tenants: Mapping[str, Tenant | None]) -> bool:
        """Which grant applies to a person depends on who is a member, and on which tenants are archived."""
        members = (key for key_id in keys if (key := self._state[KEYS].get(key_id)) and key.is_member)
        pairs = ((earlier, self._state[TENANTS].get(name)) for name, earlier in tenants.items())
        return any(members) or any((old and old.archived_at) != (new and new.archived_at) for old, new in pairs)
