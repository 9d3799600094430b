# shellcheck shell=bash
# Sourced by scripts/vm: takes packages from Debian's suites, without installing them or changing apt's own state.

debian_mirror() {
    # shellcheck disable=SC2016 # apt expands it
    echo "${FLOODWAY_DEBIAN_MIRROR:-$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)}"
}

# Keeps a state for apt in the folder $1, with the suites that follow. Sets `private` to the options that select it.
open_suites() {
    local work=$1 mirror suite
    local options='arch=amd64 target=Packages signed-by=/usr/share/keyrings/debian-archive-keyring.gpg'
    mirror=$(debian_mirror)
    [[ $mirror ]] || { as_root apt-get update -qq && mirror=$(debian_mirror); }
    [[ $mirror ]] || fail "apt has no Debian mirror here, and the guests' kernels are Debian's; set FLOODWAY_DEBIAN_MIRROR to one"
    mkdir -p "$work/lists/partial" "$work/archives/partial"
    for suite in "${@:2}"; do echo "deb [$options] $mirror $suite main"; done >"$work/sources.list"
    touch "$work/status"
    private=(
        -o "Dir::Etc::SourceList=$work/sources.list"
        -o Dir::Etc::SourceParts=-
        -o "Dir::State::Lists=$work/lists"
        -o "Dir::State::status=$work/status"
        -o "Dir::State::extended_states=$work/extended_states"
        -o "Dir::Cache=$work"
        -o "Dir::Log=$work"
        -o "APT::Sandbox::User=$(id -un)"
        -o Acquire::Retries=3
    )
    apt-get "${private[@]}" update -qq --error-on=any
}

# Unpacks every package in the folder $1 into the folder $2.
unpack_packages() {
    local package
    for package in "$1"/*.deb; do dpkg-deb --extract "$package" "$2"; done
}
