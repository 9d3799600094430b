# shellcheck shell=bash
# Sourced by the scripts beside it: their options, and the talk with the kernel's pktgen.
set -euo pipefail

pktgen=/proc/net/pktgen
interface='' address='' mac='' ports=514 size='' source='' rate='' delay=0 count=100000 clones=0
threads=1 first_thread=0 checksum='' ipv6='' append='' verbose='' by=dscp
: "${burst:=1}" "${terminals:=1}"
devices=()

fail() {
    echo "error: $1" >&2
    exit "${2:-1}"
}

usage() {
    sed -n '/shellcheck/d; 2,/^[^#]/s/^# //p' "$0"
    cat <<END

usage: $0 -i INTERFACE -d ADDRESS -m MAC [OPTION...]

  -i INTERFACE  to send on
  -d ADDRESS    the backend's
  -m MAC        the backend's, or the next hop's
  -p PORT       the backend's, or FIRST-LAST (514)
  -r RATE       messages a second, in all (flat out)
  -w NANOS      the wait between a thread's messages, in place of -r
  -n COUNT      messages from each thread (100000)
  -s SIZE       of a frame, without its FCS (60, or 78 with -6)
  -t THREADS    how many to use (1)
  -f THREAD     the first, which is also its CPU (0)
  -b BURST      copies of a frame to send back to back ($burst); veth refuses it
  -c CLONES     times to use a frame again (0); veth refuses it
  -k            add UDP checksums
  -6            IPv6, which has them anyway
  -S ADDRESS    the first terminal's (198.18.0.1, or 2001:2::1)
  -T TERMINALS  how many take turns ($terminals); IPv4 only
  -B dscp|port  what tells priority-mix's priorities apart (dscp)
  -a            add to what is set up and do not start; \`echo start >$pktgen/pgctrl\` does
  -v, -x        show each setting, or every command
END
}

# Checks that the argument of the option at hand is a number from $1 to $2.
number() {
    if [[ ! $OPTARG =~ ^[0-9]{1,12}$ ]] || ((10#$OPTARG < $1 || 10#$OPTARG > $2)); then
        fail "-$option takes a whole number from $1 to $2, not '$OPTARG'" 2
    fi
    echo $((10#$OPTARG))
}

# pktgen itself would take a wrong address for 0.0.0.0.
is_address() {
    local byte='(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])' group='[[:xdigit:]]{1,4}'
    if [[ $ipv6 ]]; then
        [[ $1 =~ ^($group:){7}$group$ || $1 =~ ^($group(:$group){0,6})?::($group(:$group){0,6})?$ ]]
    else
        [[ $1 =~ ^($byte\.){3}$byte$ ]]
    fi
}

while getopts 'i:d:m:p:r:w:n:s:t:f:b:c:S:T:B:k6avxh' option; do
    case $option in
    i) interface=$OPTARG ;;
    d) address=$OPTARG ;;
    m) mac=$OPTARG ;;
    p) ports=$OPTARG ;;
    r) rate=$(number 1 1000000000) ;;
    w) delay=$(number 0 1000000000) ;;
    # To pktgen 0 means for ever, and its numbers have 32 bits.
    n) count=$(number 1 4294967295) ;;
    s) size=$(number 60 9014) ;;
    t) threads=$(number 1 64) ;;
    f) first_thread=$(number 0 4095) ;;
    b) burst=$(number 1 1024) ;;
    c) clones=$(number 0 1000000) ;;
    S) source=$OPTARG ;;
    T) terminals=$(number 1 65536) ;;
    B) by=$OPTARG ;;
    k) checksum=yes ;;
    6) ipv6=yes checksum=yes ;;
    a) append=yes ;;
    v) verbose=yes ;;
    x) set -x ;;
    h) usage && exit ;;
    *) fail "see $0 -h" 2 ;;
    esac
done
((OPTIND > $#)) || fail "'${!OPTIND}' belongs to no option; see $0 -h" 2
[[ $interface && $address && $mac ]] || fail "say where to send with -i, -d and -m, which have no defaults; see $0 -h" 2
if [[ $ipv6 ]]; then : "${size:=78}" "${source:=2001:2::1}"; else : "${size:=60}" "${source:=198.18.0.1}"; fi
is_address "$address" || fail "-d takes one IPv4 address, or with -6 one of IPv6, not '$address'" 2
is_address "$source" || fail "-S takes one address of the same kind as -d, not '$source'" 2
[[ $mac =~ ^([[:xdigit:]]{2}:){5}[[:xdigit:]]{2}$ ]] || fail "-m takes six pairs of hex digits with colons, not '$mac'" 2
first_port=$(option=p OPTARG=${ports%-*} number 1 65533)
last_port=$(option=p OPTARG=${ports#*-} number "$first_port" 65533)
[[ $by == dscp || $by == port ]] || fail "-B takes dscp or port, not '$by'" 2
[[ ! $ipv6 ]] || ((terminals == 1)) || fail "pktgen sends IPv6 from one address only; floodway-bench load --terminals has more" 2
[[ ! $ipv6 ]] || ((size >= 78)) || fail "over IPv6, pktgen's header needs -s 78 or more" 2
[[ ! $rate ]] || ((delay == 0)) || fail "give -r or -w, not both" 2
[[ ! $rate ]] || delay=$((1000000000 * threads / rate))

[[ -d $pktgen ]] ||
    fail "the pktgen module is not loaded; try 'sudo modprobe pktgen'. If this kernel has none, use 'floodway-bench load', which needs no module"
[[ -w $pktgen/pgctrl ]] || fail "pktgen takes root; run this with sudo"
[[ $interface != */* && -e /sys/class/net/$interface/ifindex ]] || fail "there is no interface '$interface'"
[[ -e $pktgen/kpktgend_$((first_thread + threads - 1)) ]] || fail "there are not so many CPUs; lower -f or -t"

# Gives a file of pktgen's each of the following settings.
tell() {
    local setting
    for setting in "${@:2}"; do
        [[ ! $verbose ]] || echo "$1: $setting" >&2
        echo "$setting" 2>/dev/null >"$pktgen/$1" || fail "pktgen refuses '$setting' for $1; the driver may not allow it"
    done
}

if [[ ! $append ]]; then
    tell pgctrl reset
    trap 'tell pgctrl reset' EXIT
fi

# The IPv4 address of the last terminal.
last_source() {
    local a b c d last
    IFS=. read -r a b c d <<<"$source"
    last=$(((a << 24 | b << 16 | c << 8 | d) + terminals - 1))
    echo "$((last >> 24 & 255)).$((last >> 16 & 255)).$((last >> 8 & 255)).$((last & 255))"
}

# Sets up $2 percent of the load on every thread, under the name $1, with the DSCP $3 and the port raised by $4.
add() {
    local thread device number marking
    marking=$(printf %02x $(($3 << 2)))
    for ((thread = first_thread; thread < first_thread + threads; thread++)); do
        number=$(find "$pktgen/" -name '*@*' | wc -l)
        device=$interface@$number
        tell "kpktgend_$thread" "add_device $device"
        # The sink tells each device's numbers apart by its source port.
        tell "$device" "count $(((count * $2 + 99) / 100))" "delay $((delay * burst * 100 / $2))" "pkt_size $size" \
            "dst_mac $mac" "udp_dst_min $((first_port + $4))" "udp_dst_max $((last_port + $4))" \
            "udp_src_min $((40000 + number))" "udp_src_max $((40000 + number))" "flag QUEUE_MAP_CPU"
        if [[ $ipv6 ]]; then
            tell "$device" "dst6 $address" "src6 $source" "traffic_class $marking"
        else
            tell "$device" "dst $address" "src_min $source" "src_max $(last_source)" "tos $marking"
        fi
        [[ ! $checksum ]] || tell "$device" "flag UDPCSUM"
        ((burst == 1)) || tell "$device" "burst $burst"
        ((clones == 0)) || tell "$device" "clone_skb $clones"
        devices+=("$device $1")
    done
}

# Sends until every count is reached, or Ctrl-C, and prints what each device sent.
start() {
    local entry state sent speed
    [[ ! $append ]] || return 0
    trap : INT
    echo start 2>/dev/null >"$pktgen/pgctrl" || echo "stopped early" >&2
    for entry in "${devices[@]}"; do
        state=$(<"$pktgen/${entry% *}")
        sent=$(sed -n 's/.*pkts-sofar: \([0-9]*\).*/\1/p' <<<"$state")
        speed=$(sed -n 's/^ *\([0-9]*\)pps .*/\1/p' <<<"$state")
        ((sent > 0)) || fail "nothing was sent; is $interface up, and has it a carrier?"
        echo "${entry#* }: sent $sent, ${speed:-?} a second"
    done
}
