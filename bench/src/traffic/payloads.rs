//! Sample messages of real protocols.

pub fn syslog(pri: u8) -> String {
    format!("<{pri}>1 2026-03-01T12:00:00.000Z pump7.example.com monitor 812 - - inlet pressure is 2.4 bar")
}

pub fn invite(callee: &str) -> String {
    let offer = "v=0\r\no=- 1 1 IN IP4 192.0.2.1\r\ns=-\r\nc=IN IP4 192.0.2.1\r\nt=0 0\r\n\
                 m=audio 30000 RTP/AVP 8 101\r\na=rtpmap:8 PCMA/8000\r\na=rtpmap:101 telephone-event/8000\r\n";
    format!(
        "INVITE {callee} SIP/2.0\r\n\
         Via: SIP/2.0/UDP 192.0.2.1:40000;branch=z9hG4bK5c1e09d2;rport\r\n\
         Max-Forwards: 70\r\n\
         From: <sip:phone41@example.com>;tag=7f3a61\r\n\
         To: <{callee}>\r\n\
         Call-ID: 0be4d7a2915c@192.0.2.1\r\n\
         CSeq: 1 INVITE\r\n\
         Contact: <sip:phone41@192.0.2.1:40000>\r\n\
         Content-Type: application/sdp\r\n\
         Content-Length: {}\r\n\r\n{offer}",
        offer.len()
    )
}
