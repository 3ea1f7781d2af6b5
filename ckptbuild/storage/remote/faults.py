"""Tries again after a fault that may pass, and words one that will not.

A library's own message can hold a signed URL or a key's name. So it is searched for a few facts and never passed on.
"""

import random
import re
import time
from collections.abc import Callable

from ckptbuild import progress
from ckptbuild.errors import Cancelled, Error, Unavailable

PAUSES = (0.1, 0.4, 1.5, 4.0, 8.0)  # seconds, at most
_PATIENCE = 600  # seconds that a server may ask for

_STATUS = re.compile(r"(?:status code: |error ')(\d{3})\b|\b(\d{3}) Client Error")
_CODE = re.compile(r"<Code>(\w+)</Code>")
_TOLD = {"ratelimit": re.compile(r"\bt=(\d+)"), "retry-after": re.compile(r"^(\d+)$")}
_UNAUTHORISED = {"400", "401", "403"}  # S3 answers an expired token with 400
_PASSING = {"408", "429", "RequestTimeout"}
_NETWORK = re.compile(r"connection (refused|reset)|timed? ?out|dns error|name resolution", re.IGNORECASE)
_LASTING = {
    "incorrectly configured region": "the bucket is in another region; set AWS_REGION to it",
    "certificate": "the server's certificate is not trusted; name its authority's in SSL_CERT_FILE",
    "empty path segment": "a name there has two slashes in a row; rename that object",
    "illegal character sequence": "a name there has a part such as '..' or a control character; rename that object",
    "range request not supported": "the server ignores ranged requests; copy the files to a folder",
    "offline mode": "HF_HUB_OFFLINE is set; unset it",
}


def persist[T](request: Callable[[], T], url: str, credentials: str, renew: Callable[[], None] | None = None) -> T:
    """The result of a request that is safe to repeat.

    `credentials` tells the user where they come from. `renew` fetches them again, after the first refusal.
    """
    pauses = iter(PAUSES)
    while True:
        progress.current().advance(0)
        try:
            return request()
        except Error, Cancelled:
            raise
        except Exception as error:
            text, kind, told = str(error), type(error).__name__, _told_to_wait(error)
        status = _STATUS.search(text)
        facts = [status[1] or status[2], *_CODE.findall(text)[:1]] if status else []
        if facts and facts[0].startswith("4") and _PASSING.isdisjoint(facts):
            if not renew or facts[0] not in _UNAUTHORISED:
                raise Unavailable(url, f"refused ({' '.join(facts)})", f"check the URL and {credentials}")
            renew()
            renew = None
            continue
        if lasting := [message for sign, message in _LASTING.items() if sign in text.lower()]:
            raise Error(url, lasting[0], "")
        if (pause := next(pauses, None)) is None:
            fact = " ".join(facts) or (found[0].lower() if (found := _NETWORK.search(text)) else kind)
            raise Unavailable(url, f"still failing after retries ({fact})", f"check the network and {credentials}")
        if told > _PATIENCE:
            raise Unavailable(url, f"the server allows no request for {told:,} s", "build again then")
        if told:
            progress.notice("the server limited the rate of requests, so the build waited", passing=True)
        _wait(told + pause * random.uniform(0.5, 1))


def _told_to_wait(error: Exception) -> int:
    """The seconds that a 429 asks for. The Hub says `RateLimit: "resolvers";r=0;t=55`."""
    reply = getattr(error, "response", None)
    if reply is None or reply.status_code != 429:
        return 0
    return max(
        int(found[1]) if (found := form.search(reply.headers.get(name, ""))) else 0 for name, form in _TOLD.items()
    )


def _wait(seconds: float) -> None:
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        progress.current().advance(0)
        time.sleep(min(left, 0.1))
