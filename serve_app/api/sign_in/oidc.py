"""Asking an OpenID Connect provider who someone is, by the code flow with PKCE. Its tokens are not kept."""

import asyncio
import logging
import os
import secrets
import ssl
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

from authlib.common.errors import AuthlibBaseError

from cluster.common.errors import SlotbookError, Unauthenticated, Unavailable
from cluster.config.schema import OidcConfig
from cluster.protocol.callers import Person

logger = logging.getLogger(__name__)

_ANSWER_WITHIN_S = 10
_MOST_AT_ONCE = 32
_REDISCOVER_AFTER_S = 3600
_LONGEST_NAME = 64
_AWAY = ("oidc_unavailable", "The identity provider is not answering as it should. The gateway's log has the cause.")


class Attempt(NamedTuple):
    """The secrets of one try. Its browser keeps them, so that it may come back through any gateway."""

    state: str
    nonce: str
    code_verifier: str

    @classmethod
    def new(cls) -> "Attempt":
        return cls(*(secrets.token_urlsafe() for _ in cls._fields))


class IdentityProvider:
    def __init__(self) -> None:
        self._known: tuple[OidcConfig, float, Any] | None = None
        self._room = asyncio.Semaphore(_MOST_AT_ONCE)

    async def where_to_ask(self, config: OidcConfig, attempt: Attempt, redirect_uri: str) -> str:
        async with self._client(config) as client:
            return str((await client.create_authorization_url(redirect_uri, **attempt._asdict()))["url"])

    async def person(self, config: OidcConfig, attempt: Attempt, redirect_uri: str, code: str) -> Person:
        async with self._client(config) as client:
            token = await client.fetch_access_token(redirect_uri, code=code, code_verifier=attempt.code_verifier)
            required = {"iss": client.server_metadata["issuer"], "aud": config.client_id, "nonce": attempt.nonce}
            options = {claim: {"essential": True, "value": value} for claim, value in required.items()}
            if not (claims := await client.parse_id_token(token, attempt.nonce, options)):
                raise SlotbookError("Its answer has no ID token.")
            lacks_some = "email" not in claims or (config.groups and config.groups_claim not in claims)
            if lacks_some and "userinfo_endpoint" in client.server_metadata:
                claims = {**await client.userinfo(token={**token, "userinfo": claims}), **claims}
            return _person(claims, config)

    @asynccontextmanager
    async def _client(self, config: OidcConfig) -> AsyncIterator[Any]:
        if self._room.locked():
            raise Unavailable(*_AWAY)
        try:
            async with self._room, asyncio.timeout(_ANSWER_WITHIN_S):
                if not self._known or self._known[0] != config or time.monotonic() > self._known[1]:
                    self._known = config, time.monotonic() + _REDISCOVER_AFTER_S, await _discover(config)
                yield self._known[2]
        except Exception as error:  # whatever another's server may answer
            cause = str(error) if isinstance(error, AuthlibBaseError | SlotbookError) else repr(error)
            logger.warning("A sign-in at %s failed: %.300s", config.issuer, cause)
            if isinstance(error, AuthlibBaseError):
                message = "The identity provider's answer did not hold. The gateway's log says why."
                raise Unauthenticated("oidc_failed", message) from None
            raise Unavailable(*_AWAY) from None


async def _discover(config: OidcConfig) -> Any:
    client = await asyncio.to_thread(_new_client, config)
    issuer = (await client.load_server_metadata())["issuer"]
    if issuer.rstrip("/") != config.issuer:
        raise SlotbookError(f"It calls itself {issuer}. If that is right, give it as oidc.issuer.")
    return client


def _new_client(config: OidcConfig) -> Any:
    """The import and the certificates take long enough to stall streams, and most gateways never need them."""
    from authlib.integrations.starlette_client import OAuth

    return OAuth().register(
        "provider",
        client_id=config.client_id,
        client_secret=os.environ[config.client_secret_env].strip() if config.client_secret_env else None,
        server_metadata_url=f"{config.issuer}/.well-known/openid-configuration",
        client_kwargs={
            "scope": " ".join(dict.fromkeys(("openid", *config.scopes))),
            "code_challenge_method": "S256",
            "verify": ssl.create_default_context(),
            "timeout": _ANSWER_WITHIN_S,
            "trust_env": config.issuer.startswith("https:"),  # no proxy can reach this machine's loopback
        },
    )


def _person(claims: Mapping[str, Any], config: OidcConfig) -> Person:
    """Its name is only for show: anyone may be able to choose their own."""
    subject, groups = str(claims["sub"]), claims.get(config.groups_claim)
    name = str(claims.get("email") or claims.get("preferred_username") or claims.get("name") or subject)
    named = config.groups.intersection(map(str, groups if isinstance(groups, list) else filter(None, [groups])))
    return Person(subject, "".join(filter(str.isprintable, name))[:_LONGEST_NAME], tuple(sorted(named)))
