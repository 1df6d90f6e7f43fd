"""Certificate files as operators bring them."""

from datetime import timedelta
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import serialization as forms
from cryptography.hazmat.primitives.serialization import pkcs12

from cluster.common.certificates import Certificate
from cluster.common.clock import utc_now
from cluster.common.errors import SlotbookError
from cluster.config.file import load_config

NOW = utc_now()
AUTHORITY = Certificate.new_authority(NOW)
ISSUED = AUTHORITY.issue(["gpus.example.org"], NOW)
CHAIN = ISSUED.chain + AUTHORITY.chain
LEAF, KEY = x509.load_pem_x509_certificate(ISSUED.chain), forms.load_pem_private_key(ISSUED.key, None)
PLAIN, LOCKED = forms.NoEncryption(), forms.BestAvailableEncryption(b"secret")


def key_as(encoding="PEM", form="PKCS8", encryption=PLAIN):
    return KEY.private_bytes(getattr(forms.Encoding, encoding), getattr(forms.PrivateFormat, form), encryption)


def read(folder, certificate, key, now=NOW):
    (folder / "cert").write_bytes(certificate)
    (folder / "key").write_bytes(key or b"")
    return Certificate.read(folder / "cert", key and folder / "key", now)


USABLE = {
    "a chain": (CHAIN, ISSUED.key),
    "a chain backwards": (AUTHORITY.chain + ISSUED.chain, ISSUED.key),
    "the leaf twice": (ISSUED.chain + CHAIN, ISSUED.key),
    "the key first": (ISSUED.key + CHAIN, None),
    "the key last": (CHAIN + ISSUED.key, None),
    "from Windows": tuple(b"\xef\xbb\xbf" + one.replace(b"\n", b"\r\n") for one in (CHAIN, ISSUED.key)),
    "joined with no line break": (ISSUED.chain.strip() + AUTHORITY.chain.strip(), ISSUED.key.strip()),
    "with openssl's notes": (b"Bag Attributes\n    localKeyID: 01\n" + CHAIN + b"Key Attributes\n" + ISSUED.key, None),
    "a traditional key": (CHAIN, key_as(form="TraditionalOpenSSL")),
    "a key in DER": (CHAIN, key_as("DER")),
}
UNUSABLE = {
    "encrypted": (CHAIN, key_as(encryption=LOCKED), "is encrypted"),
    "encrypted the old way": (CHAIN, key_as(form="TraditionalOpenSSL", encryption=LOCKED), "is encrypted"),
    "encrypted in DER": (CHAIN, key_as("DER", encryption=LOCKED), "is encrypted"),
    "mismatched": (ISSUED.chain, AUTHORITY.key, "is not that of any certificate"),
    "no key": (CHAIN, None, "holds no whole private key"),
    "swapped": (ISSUED.key, CHAIN, "holds no whole certificate"),
    "cut short": (ISSUED.chain[:300], ISSUED.key, "holds no whole certificate"),
    "empty": (b"", ISSUED.key, "holds no whole certificate"),
    "UTF-16": (CHAIN.decode().encode("utf-16"), ISSUED.key, "as UTF-8"),
    "pfx": (pkcs12.serialize_key_and_certificates(b"", KEY, LEAF, None, PLAIN), None, "openssl pkcs12"),
}


@pytest.mark.parametrize("form", USABLE)
def test_every_usual_form_gives_the_same_chain_and_key(tmp_path, form):
    assert read(tmp_path, *USABLE[form]) == Certificate(CHAIN, ISSUED.key)


def test_a_certificate_may_be_in_der(tmp_path):
    assert read(tmp_path, LEAF.public_bytes(forms.Encoding.DER), key_as("DER")) == ISSUED


@pytest.mark.parametrize("form", UNUSABLE)
def test_an_unusable_file_is_refused_with_the_cause(tmp_path, form):
    *contents, cause = UNUSABLE[form]
    with pytest.raises(SlotbookError, match=cause):
        read(tmp_path, *contents)


@pytest.mark.parametrize(("days", "cause"), [(91, "expired at"), (-2, "is not valid before")])
def test_a_certificate_outside_its_dates_is_refused(tmp_path, days, cause):
    with pytest.raises(SlotbookError, match=cause):
        read(tmp_path, CHAIN, ISSUED.key, NOW + timedelta(days=days))


def test_paths_start_at_the_configuration_file_and_a_link_is_followed_anew_at_each_read(tmp_path):
    (tmp_path / "slotbook.yaml").write_text("tls: {certificate: live.pem}")
    (link := tmp_path / "live.pem").symlink_to("1.pem")
    tls = load_config(tmp_path / "slotbook.yaml").tls
    assert Path(tls.certificate) == link
    with pytest.raises(SlotbookError, match="cannot be read: No such file"):
        tls.read_certificate(NOW)
