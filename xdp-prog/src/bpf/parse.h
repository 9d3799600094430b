// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
// Finds the UDP datagram in a frame, as the engine's `Packet::parse` does. Numbers come out in host order.
#pragma once

#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/in6.h>
#include <bpf/bpf_endian.h>

#include "generated.h"

#define TAG_LEN 4
#define MAX_TAGS 2
#define VLAN_ID_MASK 0xfff
#define IPV4_HEADER_LEN 20
#define IPV4_MORE_FRAGMENTS 0x2000
#define IPV4_OFFSET_MASK 0x1fff
#define IPV6_HEADER_LEN 40
#define UDP_HEADER_LEN 8
// Where the multicast bit of a MAC address is, when that is read as a number.
#define MAC_MULTICAST_BIT 40

enum frame_kind {
	FRAME_OTHER,
	FRAME_DATAGRAM,
	// It has the UDP header, and perhaps the start of the payload.
	FRAME_FIRST_FRAGMENT,
	// It has no UDP header, though its datagram's later fragments look as if it might.
	FRAME_OTHER_FIRST_FRAGMENT,
	FRAME_LATER_FRAGMENT,
};

struct packet {
	struct IpPrefix source;
	struct IpPrefix destination;
	__u64 destination_mac;
	__u32 ip_offset;
	__u32 payload_offset;
	// As the UDP header gives it, and how much of that is in this frame.
	__u32 payload_len;
	__u32 present_len;
	// Where a fragment's data starts in the frame, or 0 if this is no fragment.
	__u32 fragment_data;
	__u32 fragment_id;
	__u16 fragment_offset;
	__u16 has_more_fragments;
	// Those of all the fragments of a datagram add up to zero.
	__s32 fragment_balance;
	__u16 source_port;
	__u16 destination_port;
	// The id in the outer tag, and in the inner one. Each counts only if there are so many `tags`.
	__u16 vlan;
	__u16 inner_vlan;
	__u8 dscp;
	__u8 tags;
};

// The `len` bytes at `offset`, if the frame's first buffer has them.
static __always_inline __u8 *bytes_at(struct xdp_md *ctx, __u64 offset, __u32 len)
{
	// Or the compiler may test another register than the one that it adds.
	barrier_var(offset);
	if (offset > 0x7fff)
		return NULL;
	__u8 *bytes = (__u8 *)(long)ctx->data + offset;
	// Keeps the compiler from checking one pointer and reading through another, which the verifier cannot follow.
	barrier_var(bytes);
	return bytes + len <= (__u8 *)(long)ctx->data_end ? bytes : NULL;
}

static __always_inline __u64 first_buffer_len(struct xdp_md *ctx)
{
	__u64 len = (__u8 *)(long)ctx->data_end - (__u8 *)(long)ctx->data;
	// Or the compiler may keep halves of the pointers for later, which the verifier refuses.
	barrier_var(len);
	return len;
}

static __always_inline __u16 be16(const __u8 *bytes)
{
	return bpf_ntohs(*(const __u16 *)bytes);
}

static __always_inline void read_udp_header(struct packet *packet, const __u8 *header, __u32 udp)
{
	packet->source_port = be16(header);
	packet->destination_port = be16(header + 2);
	packet->payload_offset = udp + UDP_HEADER_LEN;
	packet->payload_len = be16(header + 4) - UDP_HEADER_LEN;
	packet->present_len = packet->payload_len;
}

static __always_inline int is_skipped_header(__u32 type)
{
	return type == IPPROTO_HOPOPTS || type == IPPROTO_ROUTING || type == IPPROTO_DSTOPTS || type == IPPROTO_AH;
}

// Reads an IPv6 fragment header that starts at `at`. Says whether the headers after it are worth reading.
// It is global so that the verifier checks it once, not in every round of the loop that calls it.
__noinline int read_fragment_header(struct packet *packet, __u64 header, __u32 at)
{
	__u8 next = header >> 56;
	__u16 offset = header >> 32 & 0xfff8;
	__u16 has_more = header >> 32 & 1;
	// An atomic fragment is a whole datagram.
	if (!offset && !has_more)
		return 1;
	if (!packet || packet->fragment_data)
		return 0;
	if (next != IPPROTO_UDP && next != IPPROTO_FRAGMENT && !is_skipped_header(next))
		return 0;
	packet->fragment_data = at + 8;
	packet->fragment_id = header;
	packet->fragment_offset = offset;
	packet->has_more_fragments = has_more;
	return !offset;
}

// Where the UDP header starts after IPv6 extension headers, or 0 if it is not there.
// It is global so that the verifier checks it once, not on every path that leads here.
__noinline int skip_extension_headers(struct xdp_md *ctx, __u32 at, __u32 next, struct packet *packet)
{
	for (int i = 0; i <= MAX_EXTENSION_HEADERS; i++) {
		__u64 header;
		if (bpf_xdp_load_bytes(ctx, at, &header, sizeof header))
			break;
		if (next == IPPROTO_UDP)
			return at;
		header = bpf_be64_to_cpu(header);
		if (next == IPPROTO_FRAGMENT ? !read_fragment_header(packet, header, at) : !is_skipped_header(next))
			break;
		__u8 len = header >> 48;
		at += next == IPPROTO_FRAGMENT ? 8 : next == IPPROTO_AH ? (len + 2) * 4 : (len + 1) * 8;
		next = header >> 56;
	}
	return 0;
}

// The same as the end of `parse`, for a fragment. It is global to keep it out of the way of whole datagrams.
__noinline int parse_fragment(struct xdp_md *ctx, struct packet *packet, __u32 udp, __u32 ip_end)
{
	if (!packet || packet->fragment_data > ip_end)
		return FRAME_OTHER;
	packet->fragment_balance =
		packet->has_more_fragments ? ip_end - packet->fragment_data : -(__s32)packet->fragment_offset;
	if (packet->fragment_offset)
		return FRAME_LATER_FRAGMENT;
	__u8 *header = udp ? bytes_at(ctx, udp, UDP_HEADER_LEN) : NULL;
	if (!header || udp + UDP_HEADER_LEN > ip_end || be16(header + 4) < UDP_HEADER_LEN)
		return FRAME_OTHER_FIRST_FRAGMENT;
	read_udp_header(packet, header, udp);
	if (ip_end - packet->payload_offset < packet->present_len)
		packet->present_len = ip_end - packet->payload_offset;
	return FRAME_FIRST_FRAGMENT;
}

static __always_inline enum frame_kind parse(struct xdp_md *ctx, __u32 len, struct packet *packet)
{
	// No frame with an IP header is shorter.
	__u8 *frame = bytes_at(ctx, 0, ETH_HLEN + MAX_TAGS * TAG_LEN);
	if (!frame)
		return FRAME_OTHER;
	__u8 *header;
	__u32 ip = ETH_HLEN;
	__u32 ip_end;
	__u32 udp;
	__u16 type = be16(frame + ETH_HLEN - ETH_TLEN);
	packet->destination_mac = bpf_be64_to_cpu(*(__u64 *)frame) >> 16;
	packet->vlan = be16(frame + ETH_HLEN) & VLAN_ID_MASK;
	if (type == ETH_P_8021Q || type == ETH_P_8021AD) {
		ip = ETH_HLEN + TAG_LEN;
		type = be16(frame + ip - ETH_TLEN);
	}
	if (type == ETH_P_8021Q || type == ETH_P_8021AD) {
		packet->inner_vlan = be16(frame + ETH_HLEN + TAG_LEN) & VLAN_ID_MASK;
		ip = ETH_HLEN + 2 * TAG_LEN;
		type = be16(frame + ip - ETH_TLEN);
	}
	packet->ip_offset = ip;
	packet->tags = (ip - ETH_HLEN) / TAG_LEN;

	if (type == ETH_P_IP) {
		header = bytes_at(ctx, ip, IPV4_HEADER_LEN);
		// The first byte is the version, then the header's length in words.
		if (!header || header[0] < 0x45 || header[0] > 0x4f || header[9] != IPPROTO_UDP)
			return FRAME_OTHER;
		packet->source = (struct IpPrefix){ FAMILY_BITS + 32, .address = { *(__u32 *)(header + 12) } };
		packet->destination = (struct IpPrefix){ FAMILY_BITS + 32, .address = { *(__u32 *)(header + 16) } };
		packet->dscp = header[1] >> 2;
		udp = ip + (header[0] & 0xf) * 4;
		ip_end = ip + be16(header + 2);
		__u16 flags = be16(header + 6);
		if (flags & (IPV4_MORE_FRAGMENTS | IPV4_OFFSET_MASK)) {
			packet->fragment_data = udp;
			packet->fragment_id = be16(header + 4);
			packet->fragment_offset = flags << 3;
			packet->has_more_fragments = flags & IPV4_MORE_FRAGMENTS;
		}
	} else if (type == ETH_P_IPV6) {
		header = bytes_at(ctx, ip, IPV6_HEADER_LEN);
		if (!header || header[0] >> 4 != 6)
			return FRAME_OTHER;
		packet->source = packet->destination = (struct IpPrefix){ FAMILY_BITS + 128, .is_v6 = 1 };
		__builtin_memcpy(packet->source.address, (__u32 *)(header + 8), 16);
		__builtin_memcpy(packet->destination.address, (__u32 *)(header + 24), 16);
		packet->dscp = be16(header) >> 6 & 0x3f;
		__u32 after_header = ip + IPV6_HEADER_LEN;
		ip_end = after_header + be16(header + 4);
		__u8 next = header[6];
		udp = next == IPPROTO_UDP ? after_header : skip_extension_headers(ctx, after_header, next, packet);
	} else {
		return FRAME_OTHER;
	}

	if (ip_end > len)
		return FRAME_OTHER;
	if (packet->fragment_data)
		return parse_fragment(ctx, packet, udp, ip_end);
	header = udp ? bytes_at(ctx, udp, UDP_HEADER_LEN) : NULL;
	if (!header || be16(header + 4) < UDP_HEADER_LEN || udp + be16(header + 4) > ip_end)
		return FRAME_OTHER;
	read_udp_header(packet, header, udp);
	return FRAME_DATAGRAM;
}
