# shellcheck shell=bash
# Sourced by scripts/vm: finds a QEMU that emulates igb, as 8.0 and later do.

emulates_igb() {
    "$@" -device help 2>/dev/null | grep '^name "igb"' >/dev/null
}

# Unpacks the QEMU of bookworm-backports into the folder $1, with whatever it needs that this machine lacks.
fetch_qemu() {
    local tree=$1 work=$1/work private
    echo "fetching the QEMU of Debian bookworm-backports" >&2
    rm -rf "$tree"
    open_suites "$work" bookworm bookworm-backports
    cp /var/lib/dpkg/status "$work/status"
    apt-get "${private[@]}" install -qq --download-only --no-install-recommends \
        --target-release bookworm-backports qemu-system-x86 >/dev/null
    unpack_packages "$work/archives" "$tree"
    rm -rf "$work"
}

# Sets `qemu` to the command. If the system's will not do, one is kept in the folder $1.
find_qemu() {
    local tree=$1 libraries=lib/x86_64-linux-gnu
    qemu=(qemu-system-x86_64)
    emulates_igb "${qemu[@]}" && return
    if grep -qx VERSION_CODENAME=bookworm /etc/os-release; then
        qemu=(
            env "LD_LIBRARY_PATH=$tree/usr/$libraries:$tree/$libraries" "$tree/usr/bin/qemu-system-x86_64"
            -L "$tree/usr/share/qemu" -L "$tree/usr/share/seabios" -L /usr/share/qemu -L /usr/share/seabios
        )
        emulates_igb "${qemu[@]}" || fetch_qemu "$tree"
    else
        install_packages qemu-system-x86
    fi
    emulates_igb "${qemu[@]}" || fail "the guests need an igb NIC; put QEMU 8.0 or later on PATH"
}
