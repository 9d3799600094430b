# shellcheck shell=bash
# Sourced by the other scripts: gets privileges and system packages on Debian and Ubuntu.

fail() {
    echo "error: $*" >&2
    exit 1
}

# Runs a command as root, with the caller's PATH and FLOODWAY_ variables.
as_root() {
    if ((EUID == 0)); then
        "$@"
    elif command -v sudo >/dev/null && sudo true; then
        local name kept=("PATH=$PATH")
        for name in "${!FLOODWAY_@}"; do kept+=("$name=${!name}"); done
        sudo env "${kept[@]}" "$@"
    else
        fail "installing packages, making network namespaces and loading XDP take root; run this as root, or as a user who may use sudo"
    fi
}

# Installs what building floodway needs and the packages given, if any is missing.
install_packages() {
    local package missing=()
    command -v cargo >/dev/null || fail "this needs Rust; get it from https://rustup.rs"
    command -v dpkg-query >/dev/null || fail "this installs packages on Debian and Ubuntu only; docs/development.md lists them"
    for package in build-essential clang libelf-dev pkg-config zlib1g-dev "$@"; do
        [[ $(dpkg-query --show --showformat '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
    done
    if ((${#missing[@]})); then
        as_root apt-get update -qq
        as_root env DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 install -qq --no-install-recommends "${missing[@]}"
    fi
}

# So that Debian's tools for administrators, like ip and ethtool, are found for any user.
PATH=$PATH:/usr/sbin:/sbin
