//! The packet socket that a load leaves through.

use std::io::IoSlice;
use std::os::fd::OwnedFd;

use anyhow::{Context, Result, ensure};
use nix::sys::socket::{setsockopt, sockopt};
use socket2::Socket;

use super::batch::{BatchSender, GsoBatch};
use super::headers::HeaderBuilder;
use crate::network::{Endpoint, Host};
use crate::packet::{bind, choose_queue_by_mark, packet_socket, set_packet_option};
use crate::process::output_of;

/// With these on, a veth would hand over batches unsplit and checksums unfinished.
const OFFLOADS: [&str; 2] = ["tx-checksum-ip-generic", "tx-udp-segmentation"];

pub struct PacketSender {
    end: Endpoint,
    socket: Socket,
    headers: HeaderBuilder,
    _queue_chooser: Option<OwnedFd>,
}

impl PacketSender {
    pub fn open(end: &Endpoint, to: Host, queue: Option<u32>) -> Result<Self> {
        let interface = end.interface;
        let off = OFFLOADS.map(|offload| [offload, "off"]);
        let ethtool = |arguments: &[&str]| output_of(end.namespace.command("ethtool").args(arguments));
        if end.is_ours {
            ethtool(&[&["--features", interface], off.as_flattened()].concat())?;
        } else if end.describe()?["linkinfo"]["info_kind"] == "veth" {
            let features = ethtool(&["--show-features", interface])?;
            ensure!(
                OFFLOADS.iter().all(|offload| features.contains(&format!("{offload}: off"))),
                "{interface} is a veth, which leaves frames unfinished; first run: ethtool -K {interface} {}",
                off.as_flattened().join(" ")
            );
        }
        end.namespace.enter(|| {
            let socket = packet_socket()?;
            set_packet_option(&socket, libc::PACKET_VNET_HDR, &1_i32)?;
            // On veth a queue downstream must not be able to block the sender, which would falsify load and latency.
            // On a NIC only the link's own speed blocks it, which is better than overflowing the qdisc.
            if end.is_ours {
                setsockopt(&socket, sockopt::SndBufForce, &(1 << 29))?;
            }
            bind(&socket, interface, 0)?;
            let mut queue_chooser = None;
            if let Some(queue) = queue {
                ensure!(queue < end.link.queues, "no queue {queue}: the link has {}", end.link.queues);
                socket.set_mark(queue + 1)?;
                queue_chooser = Some(choose_queue_by_mark(interface).context("cannot aim a load at a queue")?);
            }
            Ok(Self {
                end: end.clone(),
                socket,
                headers: HeaderBuilder::new(end.host, to),
                _queue_chooser: queue_chooser,
            })
        })
    }
}

impl BatchSender for PacketSender {
    fn send(&mut self, batch: &GsoBatch) -> Result<()> {
        let parts = [IoSlice::new(self.headers.of(batch)?), IoSlice::new(&batch.payloads)];
        match self.socket.send_vectored(&parts) {
            // The interface counts what it drops, frame by frame.
            Err(error) if error.raw_os_error() != Some(libc::ENOBUFS) => Err(error).context("cannot send the load"),
            _ => Ok(()),
        }
    }

    fn dropped(&self) -> Result<u64> {
        self.end.describe()?["stats64"]["tx"]["dropped"].as_u64().context("`ip link` printed no drop count")
    }
}
