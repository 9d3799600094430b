// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
// Steers a backend's messages into the AF_XDP socket of the queue that they arrived on, sheds the least urgent when
// that socket runs out of room, and passes everything else to the kernel.
// The structures shared with userspace are described in shared.rs.

#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

#include "classify.h"
#include "tag.h"

#define MAX_BACKENDS 16
#define MAX_PRIORITIES 64
#define MAX_WORKERS 64
#define MAX_PORTS (1 + MAX_BACKENDS)
#define MAX_STATIONS 65536
#define HUNG_NS 1000000000ll

// Where the bridge has a MAC address. The bits below these are the set of backends whose port it is behind.
#define STATION_TERMINALS (1 << MAX_BACKENDS)
#define STATION_HOST (2 << MAX_BACKENDS)

enum passed {
	PASSED_FRAGMENT,
	PASSED_OVERSIZE,
	PASSED_STRANGER,
	PASSED_MULTICAST,
	PASSED_HOST,
	PASSED_NO_WORKER,
	PASSED_OTHER_PORT,
};

struct port {
	__u32 ifindex, first_queue, queues, backends;
};

struct shared {
	__u32 priorities, any_from, any_to, bridged, fail_closed, has_other_ports;
	struct port ports[MAX_PORTS];
	__u32 mtu[2][MAX_BACKENDS];
	__u64 pulse[MAX_WORKERS];
	__u16 backends_of_port[65536];
};

struct queue {
	__u32 limit, shed_below;
	__u8 worker, owner[MAX_BACKENDS];
	__u32 steered __attribute__((aligned(64)));
	__u64 passed[7];
	__u64 shed[MAX_BACKENDS][MAX_PRIORITIES];
};

#define MAPPED_ARRAY(name, item)                   \
	struct {                                   \
		__uint(type, BPF_MAP_TYPE_ARRAY);  \
		__uint(map_flags, BPF_F_MMAPABLE); \
		__uint(max_entries, 1);            \
		__type(key, __u32);                \
		__type(value, item);               \
	} name SEC(".maps")

#define PREFIX_MAP(name)                              \
	struct {                                      \
		__uint(type, BPF_MAP_TYPE_LPM_TRIE);  \
		__uint(map_flags, BPF_F_NO_PREALLOC); \
		__uint(max_entries, 1);               \
		__type(key, struct address);          \
		__type(value, __u32);                 \
	} name SEC(".maps")

// The loader sets the sizes.
MAPPED_ARRAY(shared, struct shared);
MAPPED_ARRAY(queues, struct queue);
PREFIX_MAP(from);
PREFIX_MAP(to);

struct {
	__uint(type, BPF_MAP_TYPE_XSKMAP);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, __u32);
} sockets SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, MAX_STATIONS);
	__type(key, __u64);
	__type(value, __u32);
} stations SEC(".maps");

static __always_inline int pass(struct queue *queue, enum passed why)
{
	__sync_fetch_and_add(&queue->passed[why], 1);
	return XDP_PASS;
}

// The set of backends that have this address.
static __always_inline __u32 backends_at(const struct shared *all, const struct address *address, __u32 among)
{
	if (!(among & ~all->any_to))
		return among;
	__u32 *backends = bpf_map_lookup_elem(&to, address);
	return backends ? among & *backends : 0;
}

// The member of a set of one. The config allows no two backends the same port and address.
static __always_inline __u32 only(__u32 set)
{
	// A de Bruijn sequence gives each bit its own nibble of the table.
	return 0xcd7ea84fb6935210ull >> ((set & -set) * 0x09af >> 12 & 15) * 4 & (MAX_BACKENDS - 1);
}

// Port 0 faces the terminals. It is global so that the verifier checks its loop once, not on every path to it.
__noinline int port_of(__u32 ifindex)
{
	struct shared *all = nth(&shared, 0);
	for (int i = 0; all && i < MAX_PORTS; i++)
		if (all->ports[i].ifindex == ifindex)
			return i;
	return -1;
}

static __always_inline int has_hung(const struct shared *all, __u32 worker, __u64 now)
{
	return (__s64)(now - all->pulse[worker & (MAX_WORKERS - 1)]) > HUNG_NS;
}

// The most urgent priority that is shed with so little room. The least urgent goes at `shed_below`, the most
// urgent when there is none, and the others at even steps between.
static __always_inline __u32 first_shed(const struct shared *all, const struct queue *queue, __s32 room)
{
	return room <= 0 ? 0 : ((__u32)room - 1) * (all->priorities - 1) / queue->shed_below + 1;
}

SEC("xdp.frags")
int steer(struct xdp_md *ctx)
{
	struct packet packet = {};
	__u32 len = bpf_xdp_get_buff_len(ctx);
	enum found found = parse(ctx, len, &packet);
	if (found == OTHER)
		return XDP_PASS;
	__u32 whole = len == first_buffer_len(ctx);
	struct tag tag = stripped_tag(ctx);
	if (tag.type) {
		if (++packet.tags > 2)
			return XDP_PASS;
		packet.vlan = tag.control & 0xfff;
		len += TAG_LEN;
	}
	struct shared *all = nth(&shared, 0);
	if (!all)
		return XDP_PASS;
	// Floods come in at the first, and with its mitigations a call costs a tenth of this program's time.
	__u64 index = all->ports[0].ifindex == ctx->ingress_ifindex ? 0 : port_of(ctx->ingress_ifindex);
	barrier_var(index);
	if (index >= MAX_PORTS)
		return XDP_PASS;
	struct port *port = &all->ports[index];
	__u32 transmit = index != 0;
	// A queue that was added later has no socket, and is counted with the first.
	__u32 served = ctx->rx_queue_index < port->queues;
	__u32 socket = port->first_queue + (served ? ctx->rx_queue_index : 0);
	struct queue *queue = nth(&queues, socket);
	if (!queue)
		return XDP_PASS;

	struct address *terminal = transmit ? &packet.destination : &packet.source;
	struct address *service = transmit ? &packet.source : &packet.destination;
	if (found == FRAGMENT)
		return backends_at(all, service, port->backends) ? pass(queue, PASSED_FRAGMENT) : XDP_PASS;
	__u16 udp_port = transmit ? packet.source_port : packet.destination_port;
	__u32 backends = backends_at(all, service, port->backends & all->backends_of_port[udp_port]);
	if (!backends)
		return XDP_PASS;
	__u32 backend = only(backends), bridged = all->bridged >> backend & 1;

	if (!all->any_from && !bpf_map_lookup_elem(&from, terminal))
		return pass(queue, PASSED_STRANGER);
	if (bridged && packet.destination_mac >> 40 & 1)
		return pass(queue, PASSED_MULTICAST);
	// A device has room for one tag beyond its MTU.
	if (len > MAX_MESSAGE || !whole || len - (packet.tags ? 14 + TAG_LEN : 14) > all->mtu[transmit][backend])
		return pass(queue, PASSED_OVERSIZE);
	if (bridged) {
		__u64 mac = packet.destination_mac;
		__u32 *station = bpf_map_lookup_elem(&stations, &mac);
		if (station && *station & STATION_HOST)
			return pass(queue, PASSED_HOST);
		// A bridge floods what it does not know, which only matters if it has ports that we do not send to.
		if (station ? !(*station & (transmit ? STATION_TERMINALS : 1 << backend)) : all->has_other_ports)
			return pass(queue, PASSED_OTHER_PORT);
	}
	__u64 now = bpf_ktime_get_coarse_ns();
	int hung = has_hung(all, queue->worker, now) || has_hung(all, queue->owner[backend], now);
	if (!served || (hung && !(all->fail_closed >> backend & 1)))
		return pass(queue, PASSED_NO_WORKER);

	__s32 room = queue->limit - queue->steered;
	if (room <= (__s32)queue->shed_below) {
		__u32 first = first_shed(all, queue, room);
		int priority = first < all->priorities ? classify(ctx, &packet, transmit, first, queue->worker) : UNDECIDED;
		if (priority != UNDECIDED && priority >= first) {
			__sync_fetch_and_add(&queue->shed[backend][priority & (MAX_PRIORITIES - 1)], 1);
			return XDP_DROP;
		}
	}
	if (bpf_redirect_map(&sockets, socket, XDP_PASS) != XDP_REDIRECT)
		return pass(queue, PASSED_NO_WORKER);
	if (tag.type && !restore_tag(ctx, tag))
		return pass(queue, PASSED_OVERSIZE);
	__sync_fetch_and_add(&queue->steered, 1);
	return XDP_REDIRECT;
}

char LICENSE[] SEC("license") = "Dual MIT/GPL";
