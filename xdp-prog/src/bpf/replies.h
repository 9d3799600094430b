// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
// Tells the replies of the servers that floodway forwards to from all else that those servers send.
#pragma once

#include "maps.h"
#include "parse.h"

static __always_inline int is_host_address(const struct IpPrefix *address)
{
	return bpf_map_lookup_elem(&host_addresses, address) != NULL;
}

// The server that a frame's source address and `udp_port` name, if its replies come in by this port.
static __always_inline struct ServerEntry *find_server(const struct packet *packet, __u32 udp_port, __u32 port)
{
	struct ServerKey key = { .address = packet->source, .udp_port = udp_port };
	struct ServerEntry *server = bpf_map_lookup_elem(&servers, &key);
	return server && server->ports >> (port & 63) & 1 ? server : NULL;
}

// Whether the host itself awaits this datagram, as a health check or its own resolver would.
static __always_inline int has_host_socket(struct xdp_md *ctx, const struct packet *packet)
{
	struct bpf_sock_tuple tuple = {};
	struct bpf_sock *socket;
	if (packet->source.is_v6) {
		__builtin_memcpy(tuple.ipv6.saddr, packet->source.address, 16);
		__builtin_memcpy(tuple.ipv6.daddr, packet->destination.address, 16);
		tuple.ipv6.sport = bpf_htons(packet->source_port);
		tuple.ipv6.dport = bpf_htons(packet->destination_port);
		socket = bpf_sk_lookup_udp(ctx, &tuple, sizeof tuple.ipv6, BPF_F_CURRENT_NETNS, 0);
	} else {
		tuple.ipv4.saddr = packet->source.address[0];
		tuple.ipv4.daddr = packet->destination.address[0];
		tuple.ipv4.sport = bpf_htons(packet->source_port);
		tuple.ipv4.dport = bpf_htons(packet->destination_port);
		socket = bpf_sk_lookup_udp(ctx, &tuple, sizeof tuple.ipv4, BPF_F_CURRENT_NETNS, 0);
	}
	if (!socket)
		return 0;
	bpf_sk_release(socket);
	return 1;
}

static __always_inline int is_server_port(const struct GlobalState *global, __u16 port)
{
	return global->server_ports[port / 8] >> port % 8 & 1;
}

// Whether a datagram, or its first fragment, is a server's reply to a terminal.
__noinline int is_reply(struct xdp_md *ctx, const struct packet *packet, __u32 port)
{
	struct GlobalState *global = array_get(&shared, 0);
	if (!global || !packet)
		return 0;
	struct ServerEntry *server = find_server(packet, packet->source_port, port);
	if (!server)
		return 0;
	// Linux 6.1 takes no map key from the caller's memory.
	struct IpPrefix destination = packet->destination;
	if (server->sees_gateway)
		return is_host_address(&destination) && !has_host_socket(ctx, packet);
	if (is_host_address(&destination) || packet->destination_mac >> MAC_MULTICAST_BIT & 1)
		return 0;
	return global->any_from || bpf_map_lookup_elem(&from, &destination);
}

// Whether a fragment may be part of a reply.
__noinline int is_from_server(const struct packet *packet, __u32 port)
{
	return packet && find_server(packet, 0, port);
}

// The address that this replaces is the gateway's own, so nothing is lost.
static __always_inline int mark_as_reply(struct xdp_md *ctx)
{
	__u8 *mac = bytes_at(ctx, 0, ETH_ALEN);
	if (!mac)
		return 0;
	for (int i = 0; i < ETH_ALEN; i++)
		mac[i] = (__u64)REPLY_MAC >> 8 * (ETH_ALEN - 1 - i) & 0xff;
	return 1;
}
