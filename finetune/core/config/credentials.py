"""Detects and redacts credentials in URIs, because configs are saved, logged and uploaded."""

import re
from typing import Any

# Query parameters of database URIs that are never secret. Any other parameter may be secret.
_PUBLIC_PARAMETERS = "charset|sslmode|ssl_mode|sslrootcert|ssl_ca|driver|timeout|connect_timeout"
_PUBLIC_QUERY_REGEX = re.compile(rf"[?&](?:{_PUBLIC_PARAMETERS})=[\w./+-]*(?=&|$)", re.IGNORECASE)
_LOCAL_URI_REGEX = re.compile(r"(?:/|\./|file:|sqlite(?:\+\w+)?:)[^?]*$")


def may_hold_credentials(uri: str) -> bool:
    """Return whether `uri` has user information, a fragment or a possibly secret parameter.

    It is not parsed as a URL, because an unescaped password may contain any delimiter.
    """
    remainder = _PUBLIC_QUERY_REGEX.sub("", uri.strip())
    return not _LOCAL_URI_REGEX.match(remainder) and bool(re.search(r"[@?&;#=]|%40", remainder))


def redact_credentials(value: Any) -> Any:
    """Return `(hidden)` if `value` is a URI that may hold credentials, otherwise `value`.

    Configs that release 0.1.0 saved may contain such a URI.
    """
    is_uri = isinstance(value, str) and re.match(r"\s*(?!hf:)[\w+.-]+://", value)
    return "(hidden)" if is_uri and may_hold_credentials(value) else value
