"""Loads CA certificates and explains verification errors, for IMAP and Redis."""

import ssl

from milter_nb.errors import MilterNbError

# OpenSSL's X509_V_ERR_* codes, for which `ssl` has no constants.
_UNKNOWN_ISSUER_CODES = (2, 18, 19, 20, 21)
_VALIDITY_PERIOD_CODES = (9, 10)
_HOST_MISMATCH_CODES = (62, 64)
_CA_EXTENSION_CODES = (79, 89, 92)  # Not a CA, basicConstraints not critical, no keyUsage.
_STRICT_CODES = range(80, 95)
_STRICT_CAUSE = "Python verifies certificates strictly (RFC 5280), so"
_REISSUE_COMMAND = (
    "openssl x509 -x509toreq -in ca.pem -key ca.key -out ca.csr && openssl req -x509 -in ca.csr -key ca.key "
    "-days 3650 -addext keyUsage=critical,keyCertSign -out new-ca.pem"
)


def create_tls_context(
    ca_file: str | None, ca_setting: str, error_type: type[MilterNbError]
) -> ssl.SSLContext:
    """Return a context that trusts `ca_file`, or the system's CAs if it is None.

    If the file cannot be loaded, raise `error_type`, naming the setting `ca_setting`.
    """
    try:
        return ssl.create_default_context(cafile=ca_file)
    except (OSError, ValueError) as error:
        raise error_type(f"cannot load {ca_file!r}: {error}. {ca_setting} must name a PEM file.") from error


def get_certificate_remedy(error: BaseException | None, ca_setting: str) -> str | None:
    """Return the remedy if `error` is, or was raised while handling, a certificate verification error."""
    while not isinstance(error, ssl.SSLCertVerificationError):
        if error is None:
            return None
        error = error.__cause__ or error.__context__
    code = error.verify_code
    if code in _UNKNOWN_ISSUER_CODES:
        return (
            f"No trusted CA issued the server's certificate. Set {ca_setting} to the PEM file of the CA that "
            "did, and have the server send any intermediate certificates."
        )
    if code in _VALIDITY_PERIOD_CODES:
        return "Renew the server's or the CA's certificate, or correct this host's clock."
    if code in _HOST_MISMATCH_CODES:
        return "Use the host name on the certificate in the URL, or add this one to its subjectAltName."
    if code in _CA_EXTENSION_CODES:
        return (
            f"{_STRICT_CAUSE} a CA certificate needs keyUsage, which plain 'openssl req -x509' omits, and a "
            f"critical basicConstraints. Reissue it with the same key, and update {ca_setting}: "
            f"`{_REISSUE_COMMAND}`."
        )
    if code in _STRICT_CODES:
        return f"{_STRICT_CAUSE} reissue the certificate that 'openssl verify -x509_strict' rejects."
    return "Correct the server's certificate chain. 'openssl s_client -showcerts' prints it."
