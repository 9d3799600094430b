//! The names by which a protocol's numbers may be written.

use super::numbers::Names;

/// As in syslog.conf, and as in RFC 5424.
#[rustfmt::skip]
pub(super) const SYSLOG_SEVERITIES: Names = &[
    ("emerg", 0), ("alert", 1), ("crit", 2), ("err", 3), ("warning", 4), ("notice", 5), ("info", 6), ("debug", 7),
    ("emergency", 0), ("critical", 2), ("error", 3), ("warn", 4), ("informational", 6),
];

/// The common ones in IANA's list.
#[rustfmt::skip]
pub(super) const DNS_TYPES: Names = &[
    ("A", 1), ("NS", 2), ("CNAME", 5), ("SOA", 6), ("NULL", 10), ("PTR", 12), ("HINFO", 13), ("MX", 15), ("TXT", 16),
    ("AAAA", 28), ("LOC", 29), ("SRV", 33), ("NAPTR", 35), ("CERT", 37), ("DNAME", 39), ("DS", 43), ("SSHFP", 44),
    ("RRSIG", 46), ("NSEC", 47), ("DNSKEY", 48), ("NSEC3", 50), ("NSEC3PARAM", 51), ("TLSA", 52), ("CDS", 59),
    ("CDNSKEY", 60), ("SVCB", 64), ("HTTPS", 65), ("SPF", 99), ("TKEY", 249), ("IXFR", 251), ("AXFR", 252),
    ("ANY", 255), ("URI", 256), ("CAA", 257),
];

/// The common ones in IANA's list.
#[rustfmt::skip]
pub(super) const RADIUS_ATTRIBUTES: Names = &[
    ("User-Name", 1), ("User-Password", 2), ("CHAP-Password", 3), ("NAS-IP-Address", 4), ("NAS-Port", 5),
    ("Service-Type", 6), ("Framed-Protocol", 7), ("Framed-IP-Address", 8), ("Filter-Id", 11), ("State", 24),
    ("Class", 25), ("Vendor-Specific", 26), ("Called-Station-Id", 30), ("Calling-Station-Id", 31),
    ("NAS-Identifier", 32), ("Proxy-State", 33), ("Acct-Status-Type", 40), ("Acct-Delay-Time", 41),
    ("Acct-Session-Id", 44), ("Acct-Terminate-Cause", 49), ("NAS-Port-Type", 61), ("EAP-Message", 79),
    ("Message-Authenticator", 80), ("NAS-Port-Id", 87), ("NAS-IPv6-Address", 95), ("Operator-Name", 126),
];

/// `trap` is that of SNMPv1, and `trap2` that of later versions.
#[rustfmt::skip]
pub(super) const SNMP_PDUS: Names = &[
    ("get", 0), ("getnext", 1), ("response", 2), ("set", 3), ("trap", 4), ("getbulk", 5), ("inform", 6), ("trap2", 7),
    ("report", 8),
];

/// RFC 1157, 4.1.6.
#[rustfmt::skip]
pub(super) const SNMP_TRAPS: Names = &[
    ("coldStart", 0), ("warmStart", 1), ("linkDown", 2), ("linkUp", 3), ("authenticationFailure", 4),
    ("egpNeighborLoss", 5), ("enterpriseSpecific", 6),
];

/// RFC 2132, 3203 and 4388.
#[rustfmt::skip]
pub(super) const DHCP_TYPES: Names = &[
    ("discover", 1), ("offer", 2), ("request", 3), ("decline", 4), ("ack", 5), ("nak", 6), ("release", 7),
    ("inform", 8), ("forcerenew", 9), ("leasequery", 10),
];

/// RFC 8415 and 5007.
#[rustfmt::skip]
pub(super) const DHCPV6_TYPES: Names = &[
    ("solicit", 1), ("advertise", 2), ("request", 3), ("confirm", 4), ("renew", 5), ("rebind", 6), ("reply", 7),
    ("release", 8), ("decline", 9), ("reconfigure", 10), ("information-request", 11), ("leasequery", 14),
];
