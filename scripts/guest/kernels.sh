# shellcheck shell=bash
# Sourced by scripts/vm: fetches Debian's kernels.

# shellcheck disable=SC2034 # scripts/vm reads it
kernels=(6.1 6.12 backports)
declare -A suites=([6.1]=bookworm [6.12]=trixie [backports]=trixie-backports)
modules=(
    virtio_pci 9pnet_virtio 9p overlay
    virtio_net e1000 igb
    veth bridge bonding 8021q macvlan
    tun sch_ingress cls_u32 act_mirred udp_diag
    pktgen sch_prio sch_netem
)
cache=$(realpath --canonicalize-missing "${CARGO_TARGET_DIR:-target}/vm")

# Copies a module from the tree $1 to the folder $2, after those that it needs, and notes the order.
take_module() {
    local tree=$1 to=$2 name=${3//-/_} file needed
    [[ -e $to/$name.ko ]] && return
    file=$(find "$tree" -name "${name//_/[-_]}.ko*")
    if [[ -z $file ]]; then
        find "$tree" -name modules.builtin -exec cat {} + | grep "/${name//_/[-_]}.ko" >/dev/null ||
            fail "this kernel has no module $name"
        return
    fi
    xz --decompress --force --stdout "$file" >"$to/$name.ko"
    for needed in $(modinfo --field depends "$to/$name.ko" | tr , ' '); do take_module "$tree" "$to" "$needed"; done
    echo "$name" >>"$to/order"
}

# Leaves vmlinuz, modules/ and version in the kernel's folder of the cache.
fetch_kernel() {
    local kernel=$cache/$1 suite=${suites[$1]} work private version module packages
    [[ -e $kernel/wanted && $(<"$kernel/wanted") == "$suite ${modules[*]}" ]] && return
    echo "fetching the kernel of Debian $suite" >&2
    work=$kernel/work
    rm -rf "$kernel"
    mkdir -p "$kernel/modules"
    open_suites "$work" "$suite"
    version=$(apt-cache "${private[@]}" depends linux-image-amd64 | sed -n 's/.*Depends: linux-image-//p')
    # Later kernels come in several packages.
    mapfile -t packages < <(apt-cache "${private[@]}" pkgnames linux- | grep -Fx "$(printf '%s\n' linux-{image,binary,modules,base}-"$version")")
    (cd "$work" && apt-get "${private[@]}" download -qq "${packages[@]}")
    unpack_packages "$work" "$work/tree"
    cp "$(find "$work/tree" -type f -name 'vmlinuz*' -print -quit)" "$kernel/vmlinuz"
    for module in "${modules[@]}"; do take_module "$work/tree" "$kernel/modules" "$module"; done
    rm -rf "$work"
    echo "$version" >"$kernel/version"
    echo "$suite ${modules[*]}" >"$kernel/wanted"
}
