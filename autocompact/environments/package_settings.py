"""The host's settings that a build receives: package indexes, proxies and certificates."""

import configparser
import os
import re
from contextlib import suppress
from pathlib import Path

from autocompact.utils.cache import without_passwords

_PIP_KEYS = (
    "index-url extra-index-url find-links no-index trusted-host cert proxy timeout default-timeout "
    "retries constraint disable-pip-version-check"
).split()
_VARIABLES = {
    *(f"PIP_{key.upper().replace('-', '_')}" for key in _PIP_KEYS),
    *"UV_INDEX UV_DEFAULT_INDEX UV_INDEX_URL UV_EXTRA_INDEX_URL UV_FIND_LINKS".split(),
    *"NPM_CONFIG_REGISTRY NPM_CONFIG_CAFILE NODE_EXTRA_CA_CERTS GOPROXY GOSUMDB".split(),
    *"SSL_CERT_FILE SSL_CERT_DIR REQUESTS_CA_BUNDLE CURL_CA_BUNDLE".split(),
    *"HTTP_PROXY HTTPS_PROXY ALL_PROXY NO_PROXY".split(),
}
_CERTIFICATES = ["/etc/ssl/certs", "/etc/pki/tls/certs", "/etc/pki/ca-trust"]


def package_settings() -> dict[str, str]:
    """Return the settings as environment variables. A password in an address is left out."""
    found = _from_pip_files() | _from_npm_file() | dict(os.environ)
    return {
        name: without_passwords(" ".join(value.split()))
        for name, value in found.items()
        if name.upper() in _VARIABLES
    }


def paths_in(value: str) -> list[Path]:
    """Return the files and folders that a setting names."""
    paths = [Path(word.removeprefix("file://")) for word in value.split()]
    # The pages of a local index link to files beside it.
    return [path.parent if path.name == "simple" else path for path in paths if path.is_absolute()]


def paths_to_mount(settings: dict[str, str]) -> list[Path]:
    """Return the host paths that a build needs: those in the settings, and the certificates."""
    named = {path for value in settings.values() for path in paths_in(value)}
    paths = {path for path in (*named, *map(Path, _CERTIFICATES)) if path.exists()}
    return sorted(path for path in paths if not paths.intersection(path.parents))


def _from_pip_files() -> dict[str, str]:
    home = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    files = [Path("/etc/xdg/pip/pip.conf"), Path("/etc/pip.conf"), Path.home() / ".pip/pip.conf"]
    parser = configparser.RawConfigParser(strict=False)
    with suppress(configparser.Error):
        parser.read([*files, home / "pip/pip.conf", os.environ.get("PIP_CONFIG_FILE", "")])
    sections = [parser[name] for name in ("global", "install") if name in parser]
    return {
        f"PIP_{key.upper().replace('-', '_')}": value
        for section in sections
        for key, value in section.items()
    }


def _from_npm_file() -> dict[str, str]:
    path = Path.home() / ".npmrc"
    text = path.read_text(errors="replace") if path.is_file() else ""
    settings = re.findall(r"^(\w+) *= *(\S+)", text, re.MULTILINE)
    return {f"NPM_CONFIG_{key.upper()}": value for key, value in settings}
