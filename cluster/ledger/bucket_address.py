"""Works out how to reach the bucket that `ledger.url` names, which is in S3 or on the Hugging Face hub."""

import os

from cluster.common.errors import SlotbookError
from cluster.config.schema import HUB_BUCKETS, LedgerConfig

_HUB_GATEWAY = "https://s3.hf.co"


def locate(config: LedgerConfig) -> tuple[str, str, dict[str, str | None]]:
    """Returns the bucket's name, the prefix in it, and the settings of an S3 client."""
    assert config.url is not None
    if not config.is_on_hub:
        bucket, _, prefix = config.url.removeprefix("s3://").partition("/")
        endpoint = config.endpoint or os.environ.get("AWS_ENDPOINT_URL", "").strip()
        return bucket, prefix, {"endpoint": endpoint, "region": config.region, **_credentials(config)}
    namespace, bucket, *folders = config.url.removeprefix(HUB_BUCKETS).split("/")
    endpoint = f"{(config.endpoint or _HUB_GATEWAY).removesuffix(f'/{namespace}')}/{namespace}"
    # The client would take whatever is not set here from variables that may be meant for another store.
    settings = {"endpoint": endpoint, "aws_endpoint_url_s3": endpoint, "region": "us-east-1"}
    return bucket, "/".join(folders), {**settings, "virtual_hosted_style_request": "false", **_hub_credentials(config)}


def _credentials(config: LedgerConfig) -> dict[str, str]:
    """Returns the credentials in the environment, and refuses to go on without any unless that is configured.

    Given none, the library would ask a cloud's metadata address for those of the instance.
    """
    if (found := _in_environment())["access_key_id"] and found["secret_access_key"]:
        return found
    if config.instance_credentials:
        return {}
    raise SlotbookError(
        f"There are no credentials for {config.url}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or, to use "
        "those of the cloud instance, `ledger.instance_credentials: true`."
    )


def _hub_credentials(config: LedgerConfig) -> dict[str, str]:
    found = _in_environment()
    if found.pop("session_token"):  # Unlike the signature, it would follow the gateway's redirects to its CDN.
        raise SlotbookError(f"AWS_SESSION_TOKEN is another store's, and must not be sent to {config.url}. Unset it.")
    if not all(value and not value.startswith("hf_") for value in found.values()):
        raise SlotbookError(
            f"There are no S3 credentials for {config.url}, and a hub token is none. In the hub's settings, choose "
            "Generate S3 credentials for a token that may write, and set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    return found


def _in_environment() -> dict[str, str]:
    names = ("access_key_id", "secret_access_key", "session_token")
    return {name: os.environ.get(f"AWS_{name.upper()}", "").strip() for name in names}
