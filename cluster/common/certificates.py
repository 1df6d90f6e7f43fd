"""Makes TLS certificates, and reads those that an operator brings."""

import hashlib
import ssl
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from ipaddress import ip_address
from pathlib import Path
from typing import Any, Self

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from cluster.common.errors import SlotbookError
from cluster.common.units import MIB

_AUTHORITY_LASTS = timedelta(days=50 * 365)
_ISSUED_LASTS = timedelta(days=90)
_CLOCKS_DIFFER = timedelta(days=1)
_PEM = serialization.Encoding.PEM
_BEGIN = b"-----BEGIN "


@dataclass(frozen=True)
class Certificate:
    """A certificate with its key."""

    chain: bytes
    """The certificate and then any that vouch for it, in PEM."""
    key: bytes = field(repr=False)

    @classmethod
    def new_authority(cls, now: datetime) -> Self:
        """Makes a certificate that signs itself, and may `issue` others."""
        key = ec.generate_private_key(ec.SECP256R1())
        name = _named(f"Slotbook {x509.SubjectKeyIdentifier.from_public_key(key.public_key()).digest[:4].hex()}")
        # Python's strict verification refuses an authority that does not say how its key may be used.
        only_signs = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
        draft = _draft(name, key, now, _AUTHORITY_LASTS).issuer_name(name).add_extension(only_signs, True)
        return cls._of([draft.add_extension(x509.BasicConstraints(True, 0), True).sign(key, hashes.SHA256())], key)

    def issue(self, names: Iterable[str], now: datetime) -> Self:
        """Makes a server's certificate for these host names and addresses."""
        key = ec.generate_private_key(ec.SECP256R1())
        own_key: Any = serialization.load_pem_private_key(self.key, None)
        draft = _draft(_named("Slotbook gateway"), key, now, _ISSUED_LASTS).issuer_name(self._leaf.subject)
        for extension in (
            x509.SubjectAlternativeName(map(_general_name, dict.fromkeys(names))),
            x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(own_key.public_key()),
        ):
            draft = draft.add_extension(extension, False)
        return self._of([draft.sign(own_key, hashes.SHA256())], key)

    @classmethod
    def read(cls, file: Path, key_file: Path | None, now: datetime) -> Self:
        """Reads an operator's files, and raises the reason why clients would not take them."""
        key_file = key_file or file
        found = cls.parse(_content(file), _content(key_file), str(file), str(key_file))
        begins, ends = found._leaf.not_valid_before_utc, found._leaf.not_valid_after_utc
        if now > ends:
            raise SlotbookError(f"The certificate in {file} expired at {ends:%Y-%m-%d %H:%M} UTC. Renew it.")
        if now < begins:
            raise SlotbookError(
                f"The certificate in {file} is not valid before {begins:%Y-%m-%d %H:%M} UTC. Check the clock."
            )
        try:
            found.server_context()
        except ssl.SSLError as error:
            raise SlotbookError(f"OpenSSL refuses the certificate in {file}: {error.reason}. Renew it.") from None
        return found

    @classmethod
    def parse(cls, content: bytes, key_content: bytes, place: str, key_place: str) -> Self:
        """Takes PEM or DER. A chain may be in any order, since the key shows which certificate is the server's."""
        try:
            is_pem = _BEGIN in content
            chain = x509.load_pem_x509_certificates(content) if is_pem else [x509.load_der_x509_certificate(content)]
        except ValueError:
            raise SlotbookError(
                f"{place} holds no whole certificate in PEM, as UTF-8 text, or in DER. Convert a .pfx or .p12 file "
                "with `openssl pkcs12 -in FILE -nodes -out both.pem`."
            ) from None
        key = _private_key(key_content, key_place)
        if not (own := [one for one in chain if one.public_key() == key.public_key()]):
            raise SlotbookError(f"The key in {key_place} is not that of any certificate in {place}. Give the pair.")
        newest = max(own, key=lambda one: one.not_valid_after_utc)
        return cls._of([newest, *(one for one in chain if one not in own)], key)

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self._leaf.public_bytes(serialization.Encoding.DER)).hexdigest()

    def server_context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        with tempfile.NamedTemporaryFile(buffering=0) as file:  # Python reads keys only from files. This is private.
            file.write(self.chain + self.key)
            context.load_cert_chain(file.name)
        return context

    @property
    def _leaf(self) -> x509.Certificate:
        return x509.load_pem_x509_certificate(self.chain)

    @classmethod
    def _of(cls, chain: Iterable[x509.Certificate], key: Any) -> Self:
        plain_key = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        return cls(b"".join(one.public_bytes(_PEM) for one in chain), plain_key)


def _content(file: Path) -> bytes:
    try:
        with file.open("rb") as opened:
            content = opened.read(MIB + 1)
    except OSError as error:
        raise SlotbookError(f"{file} cannot be read: {error.strerror}. Check tls.certificate and tls.key.") from None
    if len(content) > MIB:
        raise SlotbookError(f"{file} is larger than 1 MiB. Check that it is a certificate or a key.")
    return content


def _private_key(content: bytes, place: str) -> Any:
    load: Callable[[bytes, None], Any]
    load = serialization.load_pem_private_key if _BEGIN in content else serialization.load_der_private_key
    try:
        return load(content, None)
    except TypeError:
        raise SlotbookError(
            f"The key in {place} is encrypted. Write a copy without the passphrase, with `openssl pkey -in FILE -out "
            "key.pem`, and give that as tls.key."
        ) from None
    except (ValueError, UnsupportedAlgorithm):
        raise SlotbookError(f"{place} holds no whole private key in PEM or DER. Give its file as tls.key.") from None


def _draft(
    name: x509.Name, key: ec.EllipticCurvePrivateKey, now: datetime, lasts: timedelta
) -> x509.CertificateBuilder:
    return (
        x509.CertificateBuilder()
        .subject_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCKS_DIFFER)
        .not_valid_after(now + lasts)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
    )


def _named(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _general_name(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ip_address(name))
    except ValueError:
        return x509.DNSName(name.encode("idna").decode())
