"""Keys and certificates, derived from the job's secret.

Whoever knows the secret can derive the private key of one certificate authority, and sign a
certificate for a new key of their own. So the processes of a job trust each other under mutual TLS,
and nothing but the secret has to be handed out.
"""

import datetime
import functools
import hashlib
import hmac
import os
import ssl
import tempfile
from typing import IO

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

PEER_PREFIX = "spiffe://dpjax/"
"""The start of the name in every process's certificate. Host names are not checked."""
_AUTHORITY = "dpjax authority"
_CURVE = ec.SECP256R1()  # gRPC does not accept Ed25519.
_PEM = serialization.Encoding.PEM


class Credentials:
    """One process's keys and certificates.

    `certificate_file`, `key_file` and `authority_file` last as long as this object.
    """

    def __init__(self, secret: str) -> None:
        # A certificate lets anyone test guesses at the secret, and scrypt makes each guess slow.
        self._master = hashlib.scrypt(os.fsencode(secret), salt=b"dpjax", n=2**14, r=8, p=1)
        # 31 bytes are always below the order of the curve.
        signer = ec.derive_private_key(int.from_bytes(self.key("authority")[:31]) + 1, _CURVE)
        own = ec.generate_private_key(_CURVE)
        peer = x509.SubjectAlternativeName([x509.UniformResourceIdentifier(f"{PEER_PREFIX}job")])
        self._files: list[IO[bytes]] = []
        self.authority_file = self._file(
            _certificate(_AUTHORITY, signer, x509.BasicConstraints(True, 0), signer)
        )
        self.certificate_file = self._file(_certificate("dpjax process", own, peer, signer))
        self.key_file = self._file(
            own.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        )

    def key(self, purpose: str) -> bytes:
        """32 bytes that are the same for all who know the secret."""
        return hmac.digest(self._master, os.fsencode(purpose), "sha256")

    @functools.cached_property
    def server(self) -> ssl.SSLContext:
        context = self._context(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
        context.num_tickets = 0  # No session is ever resumed.
        return context

    @functools.cached_property
    def client(self) -> ssl.SSLContext:
        return self._context(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))

    def _context(self, context: ssl.SSLContext) -> ssl.SSLContext:
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
        for file in self._files:
            file.seek(0)  # On macOS, a file opened through /dev/fd shares this position.
        context.load_verify_locations(self.authority_file)
        context.load_cert_chain(self.certificate_file, self.key_file)
        return context

    def _file(self, content: bytes) -> str:
        """Puts `content` in a file and returns its path, since `ssl` and JAX read only files.

        The file has no name, so a kill leaves no key behind.
        """
        self._files.append(file := tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        file.write(content)
        return f"/dev/fd/{file.fileno()}"


def _certificate(
    subject: str,
    key: ec.EllipticCurvePrivateKey,
    extension: x509.ExtensionType,
    signer: ec.EllipticCurvePrivateKey,
) -> bytes:
    builder = x509.CertificateBuilder(
        issuer_name=x509.Name.from_rfc4514_string(f"CN={_AUTHORITY}"),
        subject_name=x509.Name.from_rfc4514_string(f"CN={subject}"),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        # It is good for as long as the secret is, whatever the hosts' clocks say.
        not_valid_before=datetime.datetime(1970, 1, 1),
        not_valid_after=datetime.datetime(9999, 12, 31),
    )
    signed = builder.add_extension(extension, critical=True).sign(signer, hashes.SHA256())
    return signed.public_bytes(_PEM)
