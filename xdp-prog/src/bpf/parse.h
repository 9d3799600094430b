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
// The "more fragments" flag, and the fragment's offset.
#define IPV4_FRAGMENT_MASK 0x3fff
#define IPV6_HEADER_LEN 40
#define UDP_HEADER_LEN 8

enum frame_kind { FRAME_OTHER, FRAME_FRAGMENT, FRAME_DATAGRAM };

struct packet {
	struct IpPrefix source;
	struct IpPrefix destination;
	__u64 destination_mac;
	__u32 ip_offset;
	__u32 payload_offset;
	__u32 payload_len;
	__u16 source_port;
	__u16 destination_port;
	__u16 vlan;
	__u8 dscp;
	__u8 tags;
};

// The `len` bytes at `offset`, if the frame's first buffer has them.
static __always_inline __u8 *bytes_at(struct xdp_md *ctx, __u32 offset, __u32 len)
{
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

// Where the UDP header starts after IPv6 extension headers, or minus the kind of frame that was found instead.
// It is global so that the verifier checks it once, not on every path that leads here.
__noinline int skip_extension_headers(struct xdp_md *ctx, __u32 at, __u32 next)
{
	for (int i = 0; i <= MAX_EXTENSION_HEADERS; i++) {
		__u8 header[8];
		if (bpf_xdp_load_bytes(ctx, at, header, sizeof header))
			break;
		if (next == IPPROTO_UDP)
			return at;
		if (next == IPPROTO_FRAGMENT && header[0] == IPPROTO_UDP)
			return -FRAME_FRAGMENT;
		if (next != IPPROTO_HOPOPTS && next != IPPROTO_ROUTING && next != IPPROTO_DSTOPTS && next != IPPROTO_AH)
			break;
		at += next == IPPROTO_AH ? (header[1] + 2) * 4 : (header[1] + 1) * 8;
		next = header[0];
	}
	return -FRAME_OTHER;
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
		if (be16(header + 6) & IPV4_FRAGMENT_MASK)
			return FRAME_FRAGMENT;
		packet->dscp = header[1] >> 2;
		udp = ip + (header[0] & 0xf) * 4;
		ip_end = ip + be16(header + 2);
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
		int found = next == IPPROTO_UDP ? after_header : skip_extension_headers(ctx, after_header, next);
		if (found <= 0)
			return found ? FRAME_FRAGMENT : FRAME_OTHER;
		udp = found;
	} else {
		return FRAME_OTHER;
	}

	header = bytes_at(ctx, udp, UDP_HEADER_LEN);
	if (!header)
		return FRAME_OTHER;
	__u32 udp_len = be16(header + 4);
	if (ip_end > len || udp_len < UDP_HEADER_LEN || udp + udp_len > ip_end)
		return FRAME_OTHER;
	packet->source_port = be16(header);
	packet->destination_port = be16(header + 2);
	packet->payload_offset = udp + UDP_HEADER_LEN;
	packet->payload_len = udp_len - UDP_HEADER_LEN;
	return FRAME_DATAGRAM;
}
