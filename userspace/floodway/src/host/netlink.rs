//! A request to the kernel by netlink, and its answers.

use netlink_packet_core::{
    DecodeError, EmitWriter, Emitable, EncodeError, NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NetlinkDeserializable,
    NetlinkHeader, NetlinkMessage, NetlinkMessagePayload, NetlinkPayload,
};
use netlink_packet_core_0_9 as core_0_9;
use netlink_sys::{Socket, SocketAddr};
use std::io;

/// The socket stays in the namespace in which it was opened.
pub(super) fn open(protocol: i32) -> io::Result<Socket> {
    let socket = Socket::new(protocol)?;
    socket.connect(&SocketAddr::new(0, 0))?;
    Ok(socket)
}

pub(super) fn ask<T: NetlinkMessagePayload + NetlinkDeserializable>(
    socket: &Socket,
    request: T,
    flags: u16,
) -> io::Result<Vec<T>> {
    let mut request = NetlinkMessage::new(NetlinkHeader::default(), NetlinkPayload::InnerMessage(request));
    // A dump has an end of its own.
    request.header.flags = NLM_F_REQUEST | flags | if flags == NLM_F_DUMP { 0 } else { NLM_F_ACK };
    let mut bytes = Vec::new();
    request.emit(&mut bytes).map_err(io::Error::other)?;
    socket.send(&bytes, 0)?;
    let mut answers = Vec::new();
    loop {
        let (bytes, _) = socket.recv_from_full()?;
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            let reply = NetlinkMessage::<T>::deserialize(rest).map_err(io::Error::other)?;
            rest = rest.get((reply.header.length as usize).next_multiple_of(4)..).unwrap_or_default();
            match reply.payload {
                NetlinkPayload::InnerMessage(answer) => answers.push(answer),
                NetlinkPayload::Error(error) if !error.is_ack() => return Err(error.to_io()),
                NetlinkPayload::Done(done) if let Some(code @ ..0) = done.code => {
                    return Err(io::Error::from_raw_os_error(-code));
                }
                _ => return Ok(answers),
            }
        }
    }
}

/// [`ask`] for the netfilter and sock_diag crates, whose latest releases are built on netlink-packet-core 0.9.
pub(super) fn ask_0_9<T: core_0_9::NetlinkSerializable + core_0_9::NetlinkDeserializable>(
    socket: &Socket,
    request: T,
    flags: u16,
) -> io::Result<Vec<T>> {
    let mut bytes = vec![0; request.buffer_len()];
    request.serialize(&mut bytes);
    let parse = |answer: RawMessage| {
        let mut header = core_0_9::NetlinkHeader::default();
        header.message_type = answer.kind;
        T::deserialize(&header, &answer.bytes).map_err(|error| io::Error::other(error.to_string()))
    };
    ask(socket, RawMessage { kind: request.message_type(), bytes }, flags)?.into_iter().map(parse).collect()
}

/// A message that the caller encodes and decodes.
pub(super) struct RawMessage {
    pub kind: u16,
    pub bytes: Vec<u8>,
}

impl NetlinkMessagePayload for RawMessage {
    fn message_type(&self) -> u16 {
        self.kind
    }
}

impl Emitable for RawMessage {
    fn emit_value(&self, out: &mut EmitWriter<'_>) -> Result<(), EncodeError> {
        out.append(&self.bytes);
        Ok(())
    }
}

impl NetlinkDeserializable for RawMessage {
    fn deserialize(header: &NetlinkHeader, payload: &[u8]) -> Result<Self, DecodeError> {
        Ok(Self { kind: header.message_type, bytes: payload.to_vec() })
    }
}
