//! Requests that a server answers without a secret, and that start no work in it.

/// 2020-01-01 in NTP's seconds. It never changes, so a server never thinks that its peer has restarted.
const RECOVERY_TIME: u32 = 3_786_825_600;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PresetCheck {
    SipOptions,
    DnsQuery,
    GtpEcho,
    PfcpHeartbeat,
    CoapPing,
}

impl PresetCheck {
    /// Whether it says when its sender last restarted. Sent from the address that a real peer's messages come from, it
    /// would contradict them, and the server would end that peer's sessions.
    pub(crate) fn reports_restarts(self) -> bool {
        matches!(self, Self::GtpEcho | Self::PfcpHeartbeat)
    }

    /// With a new `id` each time, so that none passes for a retransmission.
    pub(crate) fn request(self, id: u64) -> Vec<u8> {
        let [.., high, low] = id.to_be_bytes();
        match self {
            // A proxy answers one that it may not forward, and `rport` has it answer the port that asked.
            Self::SipOptions => format!(
                "OPTIONS sip:floodway.invalid SIP/2.0\r\n\
                 Via: SIP/2.0/UDP floodway.invalid;rport;branch=z9hG4bK{id:x}\r\n\
                 Max-Forwards: 0\r\n\
                 From: <sip:check@floodway.invalid>;tag={id:x}\r\n\
                 To: <sip:floodway.invalid>\r\n\
                 Call-ID: {id:x}@floodway.invalid\r\n\
                 CSeq: 1 OPTIONS\r\n\
                 Content-Length: 0\r\n\r\n"
            )
            .into(),
            // The root's name servers, without recursion. A refusal is an answer too.
            Self::DnsQuery => [&[high, low, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0][..], &[0, 0, 2, 0, 1]].concat(),
            // The header, and a Recovery element.
            Self::GtpEcho => [&[0x40, 1, 0, 9, 0, high, low, 0][..], &[3, 0, 1, 0, 0]].concat(),
            Self::PfcpHeartbeat => {
                [&[0x20, 1, 0, 12, 0, high, low, 0][..], &[0, 96, 0, 4], &RECOVERY_TIME.to_be_bytes()].concat()
            }
            Self::CoapPing => vec![0x40, 0, high, low],
        }
    }
}
