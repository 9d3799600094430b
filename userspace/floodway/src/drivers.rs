//! What is known of each NIC driver's AF_XDP. `docs/drivers.md` says how it is known.

use af_xdp::ChunkSize;

#[derive(Clone, Copy)]
enum ZeroCopySupport {
    /// With chunks of this size.
    Sound(ChunkSize),
    /// It is used only if the config asks for it. The text says why.
    Doubtful(&'static str),
    Missing,
}

/// One driver's habits.
#[derive(Clone, Copy)]
pub struct Driver {
    zero_copy: ZeroCopySupport,
    /// While busy polling, it sends only after a `poll`. On the others that call raises an interrupt for nothing.
    pub(crate) polls_to_send: bool,
    pub(crate) busy_polls: bool,
    /// In native mode its frames may reach XDP under another device's index, as a virtual function's do.
    pub(crate) needs_generic_xdp: bool,
}

impl Driver {
    /// By the name that `ethtool -i` shows.
    pub fn named(name: &str) -> Self {
        use ZeroCopySupport::{Doubtful, Missing, Sound};
        let zero_copy = match name {
            "i40e" | "ice" | "mlx5_core" | "virtio_net" => Sound(ChunkSize::Small),
            // It sizes its buffers in whole KiB, so a small chunk would take 1,024 bytes.
            "ixgbe" => Sound(ChunkSize::Large),
            "igb" | "igc" => Doubtful("this driver's zero-copy can stall a queue, and splits long frames"),
            "ena" | "gve" => Doubtful("this driver's zero-copy restarts the device for each socket"),
            "bnxt_en" | "hv_netvsc" | "veth" => Missing,
            _ => Doubtful("this driver's zero-copy is not known to be sound"),
        };
        Self {
            zero_copy,
            polls_to_send: !["ixgbe", "i40e", "ice", "mlx5_core"].contains(&name),
            // A veth's NAPI belongs to whoever sends.
            busy_polls: name != "veth",
            needs_generic_xdp: name == "hv_netvsc",
        }
    }

    /// The least chunks with which zero-copy is tried, or why it is not. `chosen` is `terminals.zero_copy`.
    pub fn zero_copy_chunks(self, chosen: Option<bool>) -> Result<ChunkSize, String> {
        match (self.zero_copy, chosen) {
            (_, Some(false)) => Err("`terminals.zero_copy` is false".into()),
            (ZeroCopySupport::Missing, _) => Err("the driver has no zero-copy".into()),
            (ZeroCopySupport::Sound(chunks), _) => Ok(chunks),
            // Large ones hold a whole frame, however the driver rounds.
            (ZeroCopySupport::Doubtful(_), Some(true)) => Ok(ChunkSize::Large),
            (ZeroCopySupport::Doubtful(cause), None) => Err(format!("{cause}; `terminals.zero_copy = true` tries it")),
        }
    }
}
