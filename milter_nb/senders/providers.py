"""Servers and addresses that unrelated senders share. Heuristics supplement these incomplete lists."""

from functools import cache, lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_network

from milter_nb.message.connection import is_private_address
from milter_nb.senders.addresses import get_domain, list_domain_suffixes

# Mail providers: the domains of their outbound servers, and those with which they sign for customers.
_PROVIDERS = frozenset(
    b"""
    163.com amazonses.com aol.com apple.com constantcontact.com gappssmtp.com gmx.com gmx.net google.com
    hotmail.com icloud.com improvmx.com kundenserver.de mail.ru mailchannels.net mailgun.net mailgun.org
    mailjet.com mandrillapp.com mcdlv.net mcsv.net me.com messagelabs.com messagingengine.com mimecast.com
    mtasv.net onmicrosoft.com outlook.com ovh.net perfora.net pphosted.com proton.ch protonmail.ch qq.com
    rsgsv.net secureserver.net sendgrid.net sendinblue.com smtp2go.com sparkpostmail.com t-online.de web.de
    yahoo.com yandex.net zoho.com
    """.split()
)
_SHARED_NETWORKS = [
    ip_network(network)
    for networks in (
        # Google and Microsoft, for when Postfix has no name for the client.
        "74.125.0.0/16 209.85.128.0/17 2001:4860::/32 2607:f8b0::/32 2a00:1450::/32",
        "40.92.0.0/15 40.107.0.0/16 52.100.0.0/14 104.47.0.0/17 2a01:111::/32",
    )
    for network in networks.split()
]
# From addresses, or whole domains, under which anyone can have a document, an invoice or a post sent.
_SERVICES = frozenset(
    b"""
    calendar-notification@google.com docs.google.com drive-shares-dm-noreply@google.com
    drive-shares-noreply@google.com forms-receipts-noreply@google.com googlegroups.com
    adobesign.com echosign.com docusign.net hellosign.com pandadoc.net sharepointonline.com
    no-reply@dropbox.com noreply@box.com wetransfer.com notifications@github.com
    notification.intuit.com post.xero.com messaging.squareup.com service@paypal.com
    freelists.org groups.io vger.kernel.org
    """.split()
)


@lru_cache(maxsize=1024)
def is_provider(name: bytes) -> bool:
    return not _PROVIDERS.isdisjoint(list_domain_suffixes(name))


def is_shared_client(address: IPv4Address | IPv6Address) -> bool:
    return is_private_address(str(address)) or any(
        address in network for network in _get_shared_networks(address.packed[0])
    )


@cache
def _get_shared_networks(first_byte: int) -> list[IPv4Network | IPv6Network]:
    return [
        network for network in _SHARED_NETWORKS if network[0].packed[0] <= first_byte <= network[-1].packed[0]
    ]


@lru_cache(maxsize=1024)
def is_service(address: bytes) -> bool:
    return address in _SERVICES or not _SERVICES.isdisjoint(list_domain_suffixes(get_domain(address)))
