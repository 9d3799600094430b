# shellcheck shell=bash
# Sourced by scripts/vm: the guest that each test needs. A test is named PROGRAM::NAME.

# Emulation is slow, so a test runs only on the kernels that can make a difference to it.
kernels_for() {
    case $1 in
    faults::guest::igb::* | igb::*) echo backports ;; # igb has zero-copy from 6.14
    faults::guest::busy_polling::*) echo 6.1 6.12 ;;  # they name a queue's NAPI instance late
    faults::guest::bonds::lacp*) echo backports ;;
    faults::guest::bonds::* | xdp::*) echo 6.1 ;;
    faults::guest::stacked::* | pktgen::*) echo 6.12 ;;
    faults::guest::virtio::virtio_ranks*) echo 6.1 6.12 backports ;;
    *) echo 6.1 backports ;;
    esac
}

cpus_for() {
    case $1 in
    faults::guest::igb::* | igb::*) echo 2 ;;
    *) echo 1 ;;
    esac
}
