// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
// Steers a backend's messages into the AF_XDP socket of the queue that they arrived on, sheds the least urgent when
// that socket runs out of room, and passes everything else to the kernel.
//
// Types with names in CamelCase, and constants that no file here defines, are written in Rust. build.rs turns them
// into generated.h.

#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

#include "classify.h"
#include "fragments.h"
#include "generated.h"
#include "maps.h"
#include "parse.h"
#include "police.h"
#include "replies.h"
#include "vlan_tag.h"

#define HEARTBEAT_TIMEOUT_NS 1000000000ll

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
static __always_inline __u32 first_shed_priority(__u32 priorities, const struct QueueState *queue, __s32 room)
{
	return room <= 0 ? 0 : ((__u32)room - 1) * (priorities - 1) / queue->shed_below + 1;
}

// A frame, and where it has come in.
struct arrival {
	struct xdp_md *ctx;
	struct GlobalState *global;
	struct QueueState *queue;
	struct vlan_tag tag;
	// With any tag that the driver has stripped.
	__u32 len;
	__u32 is_in_one_buffer;
	__u32 queue_index;
	__u32 has_socket;
	__u32 transmit;
};

static __always_inline __s32 room_of(const struct QueueState *queue)
{
	return queue->limit - queue->steered;
}

// The last of a ring's room is kept for messages that are known to be urgent enough.
static __always_inline int is_nearly_full(const struct QueueState *queue)
{
	return room_of(queue) <= (__s32)(queue->shed_below / 8);
}

// What cannot be ranked here, yet must not be shed like a guess, leaves half of that.
static __always_inline int is_all_but_full(const struct QueueState *queue)
{
	return room_of(queue) <= (__s32)(queue->shed_below / 16);
}

static __always_inline int drop_for_lack_of_room(struct QueueState *queue)
{
	__sync_fetch_and_add(&queue->no_room, 1);
	return XDP_DROP;
}

static __always_inline int is_stranger(const struct arrival *arrival, const struct packet *packet)
{
	const struct IpPrefix *terminal = arrival->transmit ? &packet->destination : &packet->source;
	return !arrival->global->any_from && !bpf_map_lookup_elem(&from, terminal);
}

// A worker looks for a frame's headers, which end at `headers_end`, in its first buffer only.
static __always_inline int fits_socket(const struct arrival *arrival, __u32 headers_end)
{
	if (arrival->len <= MAX_MESSAGE && arrival->is_in_one_buffer)
		return 1;
	return arrival->queue->takes_jumbo && arrival->len <= MAX_JUMBO &&
	       headers_end + (arrival->tag.type ? TAG_LEN : 0) <= MAX_MESSAGE;
}

static __always_inline int fits_links(const struct arrival *arrival, const struct packet *packet, __u32 backend)
{
	// A device has room for one tag beyond its MTU.
	__u32 len = arrival->len - (packet->tags ? ETH_HLEN + TAG_LEN : ETH_HLEN);
	if (len > arrival->global->mtu[arrival->transmit][backend])
		return 0;
	// In generic mode, what is longer than the link that it came by is a batch that the kernel has yet to segment.
	return arrival->len <= MAX_MESSAGE || len <= arrival->global->mtu[!arrival->transmit][backend];
}

static __always_inline int redirect(const struct arrival *arrival)
{
	struct QueueState *queue = arrival->queue;
	__u32 buffers = 1;
	if (arrival->len > MAX_MESSAGE) {
		buffers = (arrival->len + MAX_MESSAGE - 1) / MAX_MESSAGE;
		// The kernel would count this as one drop, and the worker would give back too little room.
		if (room_of(queue) < (__s32)buffers)
			return drop_for_lack_of_room(queue);
	}
	if (bpf_redirect_map(&sockets, arrival->queue_index, XDP_PASS) != XDP_REDIRECT)
		return count_and_pass(&queue->passed.no_worker);
	if (arrival->tag.type && !restore_tag(arrival->ctx, arrival->tag))
		return count_and_pass(&queue->passed.oversize);
	__sync_fetch_and_add(&queue->steered, buffers);
	return XDP_REDIRECT;
}

// The counter for a frame that the bridge would not send to its backend's port, or NULL.
static __always_inline __u64 *goes_elsewhere(const struct arrival *arrival, const struct packet *packet, __u32 backend)
{
	__u64 mac = packet->destination_mac;
	__u32 *station = bpf_map_lookup_elem(&stations, &mac);
	if (station && *station & STATION_HOST)
		return &arrival->queue->passed.host;
	__u32 wanted = arrival->transmit ? STATION_TERMINALS : 1 << backend;
	// A bridge floods what it does not know, which only matters if it has ports that we do not send to.
	if (station ? !(*station & wanted) : arrival->global->has_other_ports)
		return &arrival->queue->passed.other_port;
	return NULL;
}

// Steers, sheds or passes a whole datagram for a backend, or its first fragment.
static __always_inline int judge(const struct arrival *arrival, const struct packet *packet, __u32 backend)
{
	struct GlobalState *global = arrival->global;
	struct QueueState *queue = arrival->queue;
	__u32 bridged = global->bridged >> backend & 1;
	__u32 fail_closed = global->fail_closed >> backend & 1;
	__u32 is_multicast = bridged && packet->destination_mac >> MAC_MULTICAST_BIT & 1;
	__u64 *elsewhere = bridged && !is_multicast ? goes_elsewhere(arrival, packet, backend) : NULL;

	// Leave to the kernel what a worker cannot take, as far as the backend's pace allows.
	__u64 *passed = NULL;
	__u64 *policed = NULL;
	if (is_stranger(arrival, packet)) {
		passed = &queue->passed.stranger;
		policed = &queue->policed.stranger;
	} else if (is_multicast) {
		passed = &queue->passed.multicast;
		policed = &queue->policed.multicast;
	} else if (!fits_socket(arrival, packet->payload_offset) || !fits_links(arrival, packet, backend)) {
		passed = &queue->passed.oversize;
		policed = &queue->policed.oversize;
	}
	if (passed) {
		__u32 reaches_backend = !arrival->transmit && !fail_closed && !elsewhere;
		if (!reaches_backend || admit_unranked(backend, packet->payload_offset + packet->payload_len))
			return count_and_pass(passed);
		__sync_fetch_and_add(policed, 1);
		return XDP_DROP;
	}
	if (elsewhere)
		return count_and_pass(elsewhere);
	__u64 now = bpf_ktime_get_coarse_ns();
	int hung = has_hung(global, queue->worker, now) || has_hung(global, queue->owners[backend], now);
	if (!arrival->has_socket || (hung && !fail_closed))
		return count_and_pass(&queue->passed.no_worker);

	// If room is short, drop what a rule would, and shed what is not urgent enough.
	__s32 room = room_of(queue);
	if (room <= (__s32)queue->shed_below) {
		__u32 priorities = global->priority_counts[backend];
		__u32 first_shed = first_shed_priority(priorities, queue, room);
		struct ranking ranking = { backend, arrival->transmit, first_shed, queue->worker };
		int priority = classify(arrival->ctx, packet, &ranking);
		if (priority == PRIORITY_DROP) {
			__sync_fetch_and_add(&queue->blocked[backend], 1);
			return XDP_DROP;
		}
		if (priority != UNDECIDED && priority >= first_shed) {
			__sync_fetch_and_add(&queue->shed[backend][priority & (MAX_PRIORITIES - 1)], 1);
			return XDP_DROP;
		}
		__u32 is_long = packet->fragment_data || arrival->len > MAX_MESSAGE;
		if (priority == UNDECIDED && first_shed < priorities && is_long && is_nearly_full(queue))
			return drop_for_lack_of_room(queue);
	}
	return redirect(arrival);
}

// A server's reply has its terminal's address only once a worker has translated it, so it cannot be ranked here.
static __always_inline int judge_reply(const struct arrival *arrival, const struct packet *packet)
{
	struct QueueState *queue = arrival->queue;
	if (!arrival->has_socket)
		return count_and_pass(&queue->passed.no_worker);
	if (!fits_socket(arrival, packet->payload_offset))
		return count_and_pass(&queue->passed.oversize);
	if (is_all_but_full(queue))
		return drop_for_lack_of_room(queue);
	return mark_as_reply(arrival->ctx) ? redirect(arrival) : XDP_PASS;
}

// A later fragment follows its first. If that is not known, it waits for it at the worker.
static __always_inline int judge_later_fragment(const struct arrival *arrival, const struct packet *packet,
						__u32 possible_backends)
{
	int fate = follow_first_fragment(packet);
	if (fate == FATE_DROPPED)
		return XDP_DROP;
	if ((fate != FATE_NOT_NOTED && fate != FATE_STEERED) || !arrival->has_socket)
		return XDP_PASS;
	if (!fits_socket(arrival, packet->fragment_data))
		return count_and_pass(&arrival->queue->passed.fragment);
	const struct GlobalState *global = arrival->global;
	struct QueueState *queue = arrival->queue;
	if (fate == FATE_STEERED) {
		// Nothing bounds how often a fragment is repeated, so even these leave room for short messages.
		if (is_all_but_full(queue))
			return drop_for_lack_of_room(queue);
		return redirect(arrival);
	}
	if (has_hung(global, queue->worker, bpf_ktime_get_coarse_ns()) && possible_backends & ~global->fail_closed)
		return XDP_PASS;
	if (is_nearly_full(queue) || (room_of(queue) <= (__s32)queue->shed_below && is_stranger(arrival, packet)))
		return drop_for_lack_of_room(queue);
	return redirect(arrival);
}

// What to remember of a first fragment. Later ones are steered anyway, unless their ring or their worker is in trouble.
static __always_inline int fate_of(const struct arrival *arrival, int verdict, __u32 port)
{
	if (verdict != XDP_REDIRECT)
		return verdict == XDP_DROP ? FATE_DROPPED : port;
	const struct QueueState *queue = arrival->queue;
	int hung = has_hung(arrival->global, queue->worker, bpf_ktime_get_coarse_ns());
	return hung || room_of(queue) <= (__s32)queue->shed_below ? FATE_STEERED : FATE_NOT_NOTED;
}

SEC("xdp.frags")
int steer(struct xdp_md *ctx)
{
	// Parse the frame.
	struct packet packet = {};
	struct arrival arrival = { .ctx = ctx, .len = bpf_xdp_get_buff_len(ctx) };
	enum frame_kind kind = parse(ctx, arrival.len, &packet);
	if (kind == FRAME_OTHER)
		return XDP_PASS;
	arrival.is_in_one_buffer = arrival.len == first_buffer_len(ctx);
	arrival.tag = stripped_tag(ctx);
	if (arrival.tag.type) {
		if (++packet.tags > MAX_TAGS)
			return XDP_PASS;
		packet.inner_vlan = packet.vlan;
		packet.vlan = arrival.tag.control & VLAN_ID_MASK;
		arrival.len += TAG_LEN;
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
	arrival.global = global;
	arrival.transmit = port_index >= global->terminal_ports;
	// A queue that was added later has no socket, and is counted with the first.
	arrival.has_socket = ctx->rx_queue_index < port->queue_count;
	arrival.queue_index = port->first_queue + (arrival.has_socket ? ctx->rx_queue_index : 0);
	arrival.queue = array_get(&queues, arrival.queue_index);
	if (!arrival.queue)
		return XDP_PASS;

	// See whether a server has sent it.
	__u32 is_servers_reply = 0;
	__u32 is_servers_fragment = 0;
	if (global->has_udp_servers) {
		// Only this program may mark a reply.
		if (packet.destination_mac == REPLY_MAC)
			return XDP_PASS;
		is_servers_reply = is_server_port(global, packet.source_port) && is_reply(ctx, &packet, port_index);
		is_servers_fragment = kind != FRAME_DATAGRAM && is_from_server(&packet, port_index);
	}

	// Find its backend.
	struct IpPrefix *service = arrival.transmit ? &packet.source : &packet.destination;
	__u32 backends = port->backends;
	if (backends & global->host_only && !is_host_address(service))
		backends &= ~global->host_only;
	if (kind != FRAME_DATAGRAM) {
		backends = backends_at(global, service, backends);
		if (!backends && !is_servers_fragment)
			return XDP_PASS;
		if (kind == FRAME_LATER_FRAGMENT)
			return judge_later_fragment(&arrival, &packet, backends);
		if (kind == FRAME_OTHER_FIRST_FRAGMENT)
			backends = 0;
	}
	__u16 udp_port = arrival.transmit ? packet.source_port : packet.destination_port;
	backends = backends_at(global, service, backends & global->backends_by_udp_port[udp_port]);
	int verdict = XDP_PASS;
	if (is_servers_reply)
		verdict = judge_reply(&arrival, &packet);
	else if (backends)
		verdict = judge(&arrival, &packet, only_backend(backends));
	if (kind != FRAME_DATAGRAM)
		note_first_fragment(&packet, fate_of(&arrival, verdict, port_index));
	return verdict;
}

char LICENSE[] SEC("license") = "Dual MIT/GPL";
