// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
// Steers a backend's messages into the AF_XDP socket of the queue that they arrived on, sheds the least urgent when
// that socket runs out of room, and passes everything else to the kernel.
//
// Types with names in CamelCase, and constants that no file here defines, are written in Rust. build.rs turns them
// into generated.h.

#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

#include "classify.h"
#include "generated.h"
#include "maps.h"
#include "parse.h"
#include "vlan_tag.h"

#define HEARTBEAT_TIMEOUT_NS 1000000000ll
// Where the multicast bit of a MAC address is, when that is read as a number.
#define MAC_MULTICAST_BIT 40

_Static_assert((MAX_WORKERS & (MAX_WORKERS - 1)) == 0, "a mask bounds the index of a worker");
_Static_assert((MAX_PRIORITIES & (MAX_PRIORITIES - 1)) == 0, "a mask bounds the index of a priority");

static __always_inline int count_and_pass(__u64 *counter)
{
	__sync_fetch_and_add(counter, 1);
	return XDP_PASS;
}

// Those of the set `among` that have this address.
static __always_inline __u32 backends_at(const struct GlobalState *global, const struct IpPrefix *address, __u32 among)
{
	if (!(among & ~global->any_to))
		return among;
	__u32 *backends = bpf_map_lookup_elem(&to, address);
	return backends ? among & *backends : 0;
}

// The member of a set of one. The config allows no two backends the same port and address.
static __always_inline __u32 only_backend(__u32 set)
{
	// A de Bruijn sequence gives each bit its own nibble of the table.
	_Static_assert(MAX_BACKENDS == 16, "the sequence and the table are for 16 bits");
	__u32 lowest_bit = set & -set;
	__u32 nibble = lowest_bit * 0x09af >> 12 & 15;
	return 0xcd7ea84fb6935210ull >> nibble * 4 & (MAX_BACKENDS - 1);
}

// It is global so that the verifier checks its loop once, not on every path to it.
__noinline int port_of(__u32 ifindex)
{
	struct GlobalState *global = array_get(&shared, 0);
	for (int i = 0; global && i < MAX_PORTS; i++)
		if (global->ports[i].ifindex == ifindex)
			return i;
	return -1;
}

static __always_inline int has_hung(const struct GlobalState *global, __u32 worker, __u64 now)
{
	return (__s64)(now - global->heartbeats[worker & (MAX_WORKERS - 1)]) > HEARTBEAT_TIMEOUT_NS;
}

// The most urgent priority that is shed with so little room. The least urgent goes at `shed_below`, the most
// urgent when there is none, and the others at even steps between.
static __always_inline __u32 first_shed_priority(const struct GlobalState *global, const struct QueueState *queue,
						 __s32 room)
{
	return room <= 0 ? 0 : ((__u32)room - 1) * (global->priority_count - 1) / queue->shed_below + 1;
}

SEC("xdp.frags")
int steer(struct xdp_md *ctx)
{
	// Parse the frame.
	struct packet packet = {};
	__u32 len = bpf_xdp_get_buff_len(ctx);
	enum frame_kind kind = parse(ctx, len, &packet);
	if (kind == FRAME_OTHER)
		return XDP_PASS;
	__u32 in_one_buffer = len == first_buffer_len(ctx);
	struct vlan_tag tag = stripped_tag(ctx);
	if (tag.type) {
		if (++packet.tags > MAX_TAGS)
			return XDP_PASS;
		packet.vlan = tag.control & VLAN_ID_MASK;
		len += TAG_LEN;
	}

	// Find the port and the queue that it came in on.
	struct GlobalState *global = array_get(&shared, 0);
	if (!global)
		return XDP_PASS;
	// Floods come in at the first, and with its mitigations a call costs a tenth of this program's time.
	__u64 port_index = global->ports[0].ifindex == ctx->ingress_ifindex ? 0 : port_of(ctx->ingress_ifindex);
	barrier_var(port_index);
	if (port_index >= MAX_PORTS)
		return XDP_PASS;
	struct PortConfig *port = &global->ports[port_index];
	__u32 transmit = port_index >= global->terminal_ports;
	// A queue that was added later has no socket, and is counted with the first.
	__u32 has_socket = ctx->rx_queue_index < port->queue_count;
	__u32 queue_index = port->first_queue + (has_socket ? ctx->rx_queue_index : 0);
	struct QueueState *queue = array_get(&queues, queue_index);
	if (!queue)
		return XDP_PASS;

	// Find its backend.
	struct IpPrefix *terminal = transmit ? &packet.destination : &packet.source;
	struct IpPrefix *service = transmit ? &packet.source : &packet.destination;
	if (kind == FRAME_FRAGMENT) {
		__u32 possible_backends = backends_at(global, service, port->backends);
		return possible_backends ? count_and_pass(&queue->passed.fragment) : XDP_PASS;
	}
	__u16 udp_port = transmit ? packet.source_port : packet.destination_port;
	__u32 backends = backends_at(global, service, port->backends & global->backends_by_udp_port[udp_port]);
	if (!backends)
		return XDP_PASS;
	__u32 backend = only_backend(backends);
	__u32 bridged = global->bridged >> backend & 1;

	// Leave to the kernel what a worker cannot take, or would send elsewhere than the bridge does.
	if (!global->any_from && !bpf_map_lookup_elem(&from, terminal))
		return count_and_pass(&queue->passed.stranger);
	if (bridged && packet.destination_mac >> MAC_MULTICAST_BIT & 1)
		return count_and_pass(&queue->passed.multicast);
	// A device has room for one tag beyond its MTU.
	if (len > MAX_MESSAGE || !in_one_buffer ||
	    len - (packet.tags ? ETH_HLEN + TAG_LEN : ETH_HLEN) > global->mtu[transmit][backend])
		return count_and_pass(&queue->passed.oversize);
	if (bridged) {
		__u64 mac = packet.destination_mac;
		__u32 *station = bpf_map_lookup_elem(&stations, &mac);
		if (station && *station & STATION_HOST)
			return count_and_pass(&queue->passed.host);
		// A bridge floods what it does not know, which only matters if it has ports that we do not send to.
		if (station ? !(*station & (transmit ? STATION_TERMINALS : 1 << backend)) : global->has_other_ports)
			return count_and_pass(&queue->passed.other_port);
	}
	__u64 now = bpf_ktime_get_coarse_ns();
	int hung = has_hung(global, queue->worker, now) || has_hung(global, queue->owners[backend], now);
	if (!has_socket || (hung && !(global->fail_closed >> backend & 1)))
		return count_and_pass(&queue->passed.no_worker);

	// Shed it if room is short and it is not urgent enough.
	__s32 room = queue->limit - queue->steered;
	if (room <= (__s32)queue->shed_below) {
		__u32 first_shed = first_shed_priority(global, queue, room);
		int priority = UNDECIDED;
		if (first_shed < global->priority_count)
			priority = classify(ctx, &packet, transmit, first_shed, queue->worker);
		if (priority != UNDECIDED && priority >= first_shed) {
			__sync_fetch_and_add(&queue->shed[backend][priority & (MAX_PRIORITIES - 1)], 1);
			return XDP_DROP;
		}
	}

	// Steer it.
	if (bpf_redirect_map(&sockets, queue_index, XDP_PASS) != XDP_REDIRECT)
		return count_and_pass(&queue->passed.no_worker);
	if (tag.type && !restore_tag(ctx, tag))
		return count_and_pass(&queue->passed.oversize);
	__sync_fetch_and_add(&queue->steered, 1);
	return XDP_REDIRECT;
}

char LICENSE[] SEC("license") = "Dual MIT/GPL";
