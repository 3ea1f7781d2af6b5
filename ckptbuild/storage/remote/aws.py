"""The endpoint, region and keys that the AWS command line would use.

obstore alone knows no profiles, single sign-on or helper programs. botocore does, and runs in a child process, because
it would otherwise keep a tenth of the memory that a build may use.
"""

import json
import os
import re
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import urlsplit

_LIFE = timedelta(minutes=9)  # botocore renews keys that have under ten minutes left
_IP_ADDRESS = re.compile(r"[\d.]+|.*:.*")


class SignInFailed(Exception):
    """Holds the kind of error that botocore met, and not its message, which may quote a secret."""


def settings(bucket: str) -> dict[str, Any]:
    """The arguments for obstore's S3 client."""
    found = _ask()
    first = [found]

    def provide() -> dict[str, Any]:
        keys: dict[str, Any] = (first.pop() if first else _ask())["keys"]
        return keys | {"expires_at": datetime.now(UTC) + _LIFE}

    signing = {"credential_provider": provide} if found["keys"] else {"skip_signature": True}
    place = {key: found[key] for key in ("endpoint", "region") if found[key]}
    endpoint = urlsplit(found["endpoint"] or "")
    if found["addressing_style"] == "virtual" and not _IP_ADDRESS.fullmatch(endpoint.hostname or ""):
        place["virtual_hosted_style_request"] = True
        if endpoint.netloc:  # obstore takes it to name the bucket already
            place["endpoint"] = endpoint._replace(netloc=f"{bucket}.{endpoint.netloc}").geturl().rstrip("/")
    return place | signing


def _ask() -> Any:
    found = json.loads(subprocess.run([sys.executable, "-P", __file__], capture_output=True, check=True).stdout)
    if "failure" in found:
        raise SignInFailed(found["failure"])
    return found


def _look_up() -> dict[str, Any]:
    from botocore.configprovider import ConfiguredEndpointProvider  # type: ignore[import-untyped]
    from botocore.session import Session  # type: ignore[import-untyped]

    session = Session()
    now = (credentials := session.get_credentials()) and credentials.get_frozen_credentials()
    return {
        "endpoint": ConfiguredEndpointProvider(session.full_config, session.get_scoped_config(), "s3").provide(),
        "region": os.environ.get("AWS_REGION") or session.get_config_variable("region"),
        "addressing_style": (session.get_config_variable("s3") or {}).get("addressing_style"),
        "keys": now and {"access_key_id": now.access_key, "secret_access_key": now.secret_key, "token": now.token},
    }


if __name__ == "__main__":
    try:
        print(json.dumps(_look_up()))
    except Exception as error:
        print(json.dumps({"failure": type(error).__name__}))
