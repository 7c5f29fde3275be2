"""Which roots the program trusts, and the authorities that stand in for them.

Each kind of client takes its roots from its own variable, and these may differ: a company's CA may be in
`NODE_EXTRA_CA_CERTS` alone. Node must then accept that company's servers, and curl must not. We cannot tell which
client has connected. So the roots are grouped by the variables that trust them, and each group gets an authority that
is added to those variables alone. A server is shown with a certificate from the authority of its own root, and a client
accepts that exactly if it would have accepted the server.
"""

import contextlib
import functools
import re
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import certifi

from asgi_recorder._proxy.authority import Authority

_ADDING = ("NODE_EXTRA_CA_CERTS", "DENO_CERT")
"""Clients trust these beside the public roots that they come with."""
_ONLY_IF_SET = ("CURL_CA_BUNDLE", "AWS_CA_BUNDLE", "HTTPLIB2_CA_CERTS", "NIX_SSL_CERT_FILE", "CODEX_CA_CERTIFICATE")
"""Their clients otherwise read one of the others."""
VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", *_ADDING, *_ONLY_IF_SET)

_SYSTEM_FILES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)
_CERTIFICATE = re.compile(rb"-----BEGIN ((?:TRUSTED )?CERTIFICATE)-----([^-]*)-----END")

Roots = dict[bytes, bytes]
"""Certificates as PEM, by their base64 text without its line ends."""


class Trust:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self._files: dict[str, Roots] = {}
        """By variable: what its file must have besides our authorities."""
        self._roots: Roots = {}
        trusting: dict[bytes, tuple[str, ...]] = {}
        for name, (in_file, elsewhere) in _roots_by_variable(environ).items():
            self._files[name] = in_file
            self._roots |= elsewhere | in_file
            for root in elsewhere | in_file:
                trusting[root] = (*trusting.get(root, ()), name)
        self._by_group = {group: Authority() for group in dict.fromkeys(trusting.values())}
        self._by_root = {root: self._by_group[group] for root, group in trusting.items()}

    def add_common_authority(self) -> Authority:
        """One that every client accepts, for use where the server is not asked. Call it before `write_files`."""
        return self._by_group.setdefault(tuple(self._files), Authority())

    def write_files(self, folder: Path) -> dict[str, str]:
        """Returns the variables that name them."""
        for name, roots in self._files.items():
            ours = [authority.certificate for group, authority in self._by_group.items() if name in group]
            (folder / f"{name}.pem").write_bytes(b"".join([*roots.values(), *ours]))
        return {name: str(folder / f"{name}.pem") for name in self._files}

    @functools.cached_property
    def context(self) -> ssl.SSLContext:
        """Accepts the servers that any of the program's clients would."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        for root in self._roots.values():
            with contextlib.suppress(ValueError, ssl.SSLError):
                context.load_verify_locations(cadata=root.decode("ascii"))
        return context

    def authority_for(self, session: ssl.SSLObject) -> Authority | None:
        """Of a session that `context` has verified."""
        inner: Any = session._sslobj  # type: ignore[attr-defined]  # the method is public from Python 3.13
        (root,) = _parse(inner.get_verified_chain()[-1].public_bytes().encode())
        return self._by_root.get(root)


def _roots_by_variable(environ: Mapping[str, str]) -> dict[str, tuple[Roots, Roots]]:
    """Those that its file has or stands for, and those that its clients trust whatever the file has."""
    read, defaults = functools.cache(_read), ssl.get_default_verify_paths()
    public, system, in_folders = read(certifi.where()), Roots(), Roots()
    for file in (defaults.openssl_cafile, *_SYSTEM_FILES):
        system |= read(file)
    for folder in (environ.get("SSL_CERT_DIR") or defaults.openssl_capath).split(":"):
        in_folders |= read(folder)
    when_unset = {
        "SSL_CERT_FILE": public | system | in_folders,
        "REQUESTS_CA_BUNDLE": read(environ.get("CURL_CA_BUNDLE", "")) or public | system,
    } | {name: Roots() for name in _ADDING}
    if environ.get("SSL_CERT_DIR"):  # curl 7 then ignores `SSL_CERT_FILE`
        when_unset["CURL_CA_BUNDLE"] = read(environ.get("SSL_CERT_FILE", "")) | system | in_folders
    found = {}
    for name in VARIABLES:
        elsewhere = public if name in _ADDING else in_folders if name == "SSL_CERT_FILE" else Roots()
        if environ.get(name):
            # One that names nothing readable is left for its clients to fail on, or to ignore, as they would.
            if (roots := read(environ[name])) or name in _ADDING:
                found[name] = roots, elsewhere
        elif name in when_unset:
            found[name] = when_unset[name], elsewhere
    return found


def _read(name: str) -> Roots:
    """Of a file, or of a folder that has OpenSSL's hashed names."""
    roots, path = Roots(), Path(name)
    with contextlib.suppress(OSError):
        for file in sorted(path.glob("????????.[0-9]")) if name and path.is_dir() else [path]:
            with contextlib.suppress(OSError):
                roots |= _parse(file.read_bytes())
    return roots


def _parse(text: bytes) -> Roots:
    return {
        b"".join(lines): b"\n".join([b"-----BEGIN %b-----" % label, *lines, b"-----END %b-----\n" % label])
        for label, body in _CERTIFICATE.findall(text)
        if (lines := body.split())
    }
