"""Creates a private certificate authority and a server certificate with the openssl command."""

import subprocess

_NEW_KEY = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"


def run_openssl(directory, command):
    subprocess.run(command, shell=True, cwd=directory, check=True, capture_output=True)


def create_certificates(directory, ca_options="", days=2):
    """Write ca.pem, which has no keyUsage unless `ca_options` adds it, and server.pem for 127.0.0.1."""
    for command in (
        f"openssl req -x509 {_NEW_KEY} {ca_options} -subj /CN=authority -keyout ca.key -out ca.pem",
        f"openssl req {_NEW_KEY} -subj /CN=server -addext subjectAltName=IP:127.0.0.1"
        " -keyout server.key -out server.csr",
        f"openssl x509 -req -in server.csr -CA ca.pem -CAkey ca.key -copy_extensions copy -days {days}"
        " -out server.pem",
    ):
        run_openssl(directory, command)
