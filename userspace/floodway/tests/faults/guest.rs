//! Real drivers, on whichever kernel `scripts/vm` has booted. Emulation is slow, so the loads are small.
//! `scripts/guest/needs.sh` has the kernels and CPUs for each module.

mod bonded_link;
mod bonds;
mod busy_polling;
mod checks;
mod igb;
mod stacked;
mod virtio;
