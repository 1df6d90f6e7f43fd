"""Asks an OpenID Connect provider who a person is, by the authorization code flow with PKCE.

The provider's tokens are used for that one question and are not kept.
"""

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

_TIMEOUT_S = 10
_MAX_CONCURRENT_CALLS = 32
_METADATA_TTL_S = 3600
_MAX_NAME_LENGTH = 64
_UNAVAILABLE = (
    "oidc_unavailable",
    "The identity provider is not answering as it should. The gateway's log has the cause.",
)


class SignInAttempt(NamedTuple):
    """The secrets of one attempt to sign in. The browser keeps them, so that it can return through any gateway."""

    state: str
    nonce: str
    code_verifier: str

    @classmethod
    def new(cls) -> "SignInAttempt":
        return cls(*(secrets.token_urlsafe() for _ in cls._fields))


class IdentityProvider:
    """A gateway's client for the configured provider. It caches the provider's metadata and bounds calls to it."""

    def __init__(self) -> None:
        self._cached: tuple[OidcConfig, float, Any] | None = None
        """The configuration that was last used, the time at which its metadata expires, and its Authlib client."""
        self._concurrency = asyncio.Semaphore(_MAX_CONCURRENT_CALLS)

    async def authorization_url(self, config: OidcConfig, attempt: SignInAttempt, redirect_uri: str) -> str:
        """Returns the provider's page to which the browser is sent to sign in."""
        async with self._client(config) as client:
            return str((await client.create_authorization_url(redirect_uri, **attempt._asdict()))["url"])

    async def fetch_person(self, config: OidcConfig, attempt: SignInAttempt, redirect_uri: str, code: str) -> Person:
        """Trades the code for an ID token, checks the token, and returns the person whom it names.

        Some providers give the email address and the groups only at their userinfo endpoint, so that is asked for
        whatever the token lacks.
        """
        async with self._client(config) as client:
            token = await client.fetch_access_token(redirect_uri, code=code, code_verifier=attempt.code_verifier)
            required = {"iss": client.server_metadata["issuer"], "aud": config.client_id, "nonce": attempt.nonce}
            options = {claim: {"essential": True, "value": value} for claim, value in required.items()}
            if not (claims := await client.parse_id_token(token, attempt.nonce, options)):
                raise SlotbookError("Its answer has no ID token.")
            wanted = {"email", *config.claims, *([config.groups_claim] if config.groups else [])}
            if not wanted <= claims.keys() and "userinfo_endpoint" in client.server_metadata:
                claims = {**await client.userinfo(token={**token, "userinfo": claims}), **claims}
            return _person_from(claims, config)

    @asynccontextmanager
    async def _client(self, config: OidcConfig) -> AsyncIterator[Any]:
        """Yields the Authlib client, and turns any failure into a refusal whose cause goes only to the log."""
        if self._concurrency.locked():
            raise Unavailable(*_UNAVAILABLE)
        try:
            async with self._concurrency, asyncio.timeout(_TIMEOUT_S):
                if not self._cached or self._cached[0] != config or time.monotonic() > self._cached[1]:
                    self._cached = config, time.monotonic() + _METADATA_TTL_S, await _discover(config)
                yield self._cached[2]
        except Exception as error:  # Another party's server can fail in any way.
            cause = str(error) if isinstance(error, AuthlibBaseError | SlotbookError) else repr(error)
            logger.warning("A sign-in at %s failed: %.300s", config.issuer, cause)
            if isinstance(error, AuthlibBaseError):
                message = "The identity provider's answer did not hold. The gateway's log says why."
                raise Unauthenticated("oidc_failed", message) from None
            raise Unavailable(*_UNAVAILABLE) from None


async def _discover(config: OidcConfig) -> Any:
    """Makes a client and loads the provider's metadata, which must name the configured issuer."""
    client = await asyncio.to_thread(_new_client, config)
    issuer = (await client.load_server_metadata())["issuer"]
    if issuer.rstrip("/") != config.issuer:
        raise SlotbookError(f"It calls itself {issuer}. If that is right, give it as oidc.issuer.")
    return client


def _new_client(config: OidcConfig) -> Any:
    """Makes an Authlib client.

    Importing Authlib and loading the certificates take long enough to stall streams, so this runs on a thread, and only
    on a gateway that needs it.
    """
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
            "timeout": _TIMEOUT_S,
            # A plain HTTP issuer is on this machine's loopback, which no proxy can reach.
            "trust_env": config.issuer.startswith("https:"),
        },
    )


def _person_from(claims: Mapping[str, Any], config: OidcConfig) -> Person:
    """Reads a person from the claims. The name is only for display, since people may be able to choose their own."""
    subject, groups = str(claims["sub"]), claims.get(config.groups_claim)
    name = str(claims.get("email") or claims.get("preferred_username") or claims.get("name") or subject)
    known_groups = config.groups.intersection(map(str, groups if isinstance(groups, list) else filter(None, [groups])))
    others = {claim: str(claims[claim]) for claim in config.claims if claims.get(claim)}
    if str(claims.get("email_verified")).lower() == "false":  # The person may have typed somebody else's address.
        others.pop("email", None)
    name = "".join(filter(str.isprintable, name))[:_MAX_NAME_LENGTH]
    if withheld := _are_groups_withheld(claims, config):
        logger.warning(
            "%s withheld the groups of %s, who is in too many, so no grant to a group applies. Have it send only the "
            "groups that are assigned to the application, or name the person in a grant's subjects.",
            config.issuer,
            name,
        )
    return Person(subject, name, tuple(sorted(known_groups)), others, withheld)


def _are_groups_withheld(claims: Mapping[str, Any], config: OidcConfig) -> bool:
    """Microsoft Entra puts one of two markers in place of the groups of a person who is in too many.

    The marker may give an address at which to ask for them. Slotbook has no permission for that, and never follows it.
    """
    marked = {*(claims.get("_claim_names") or ()), *(["groups"] if claims.get("hasgroups") else [])}
    return bool(config.groups) and config.groups_claim in marked and config.groups_claim not in claims
