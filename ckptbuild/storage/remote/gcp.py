"""Google's credentials that obstore cannot read, such as workload identity federation. google-auth reads those."""

import json
import os
from datetime import UTC
from typing import Any

from ckptbuild.extras import require

_OBSTORE_READS = ("service_account", "authorized_user")
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]


def settings() -> dict[str, Any]:
    """The arguments for obstore's Google client."""
    default = os.path.expanduser("~/.config/gcloud/application_default_credentials.json")
    if not os.path.exists(path := os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or default):
        return {}
    with open(path, "rb") as file:
        if json.load(file)["type"] in _OBSTORE_READS:
            return {}
    # Given the scopes at once, it would ask another service for the project's name.
    unscoped, _ = require("google.auth", "remote").default()
    credentials = require("google.auth.credentials", "remote").with_scopes_if_required(unscoped, _SCOPES)
    request = require("google.auth.transport.requests", "remote").Request()

    def provide() -> dict[str, Any]:
        if not credentials.valid:
            credentials.refresh(request)
        return {"token": credentials.token, "expires_at": credentials.expiry and credentials.expiry.replace(tzinfo=UTC)}

    provide()  # so that a refusal is reported as a failure to sign in
    return {"credential_provider": provide}
