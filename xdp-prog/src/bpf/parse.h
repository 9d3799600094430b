// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
// Finds the UDP datagram in a frame, as the engine's packet.rs does. Numbers come out in host order.
#pragma once

#include <bpf/bpf_endian.h>

#define MAX_MESSAGE 1792
#define MAX_EXTENSION_HEADERS 8
#define TAG_LEN 4
#define UDP 17

enum found { OTHER, FRAGMENT, DATAGRAM };

// The key of a prefix map. The family counts as the prefix's first 32 bits.
struct address {
	__u32 prefix_len;
	__u32 v6;
	__u32 words[4];
};

struct packet {
	struct address source, destination;
	__u64 destination_mac;
	__u32 ip, payload, payload_len;
	__u16 source_port, destination_port, vlan;
	__u8 dscp, tags;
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

// Where the UDP header starts after IPv6 extension headers, or minus what was found instead.
// It is global so that the verifier checks it once, not on every path that leads here.
__noinline int skip_extension_headers(struct xdp_md *ctx, __u32 at, __u32 next)
{
	for (int i = 0; i <= MAX_EXTENSION_HEADERS; i++) {
		__u8 header[8];
		if (bpf_xdp_load_bytes(ctx, at, header, sizeof header))
			break;
		if (next == UDP)
			return at;
		if (next == 44 && header[0] == UDP)
			return -FRAGMENT;
		if (next != 0 && next != 43 && next != 60 && next != 51)
			break;
		at += next == 51 ? (header[1] + 2) * 4 : (header[1] + 1) * 8;
		next = header[0];
	}
	return -OTHER;
}

static __always_inline enum found parse(struct xdp_md *ctx, __u32 len, struct packet *packet)
{
	// No frame with an IP header is shorter, and it covers two tags.
	__u8 *frame = bytes_at(ctx, 0, 22), *header;
	if (!frame)
		return OTHER;
	__u32 ip = 14, udp, end;
	__u16 type = be16(frame + 12);
	packet->destination_mac = bpf_be64_to_cpu(*(__u64 *)frame) >> 16;
	packet->vlan = be16(frame + 14) & 0xfff;
	if (type == 0x8100 || type == 0x88a8)
		ip = 18, type = be16(frame + 16);
	if (type == 0x8100 || type == 0x88a8)
		ip = 22, type = be16(frame + 20);
	packet->ip = ip;
	packet->tags = (ip - 14) / TAG_LEN;

	if (type == 0x0800) {
		header = bytes_at(ctx, ip, 20);
		if (!header || header[0] < 0x45 || header[0] > 0x4f || header[9] != UDP)
			return OTHER;
		packet->source = (struct address){ 64, 0, { *(__u32 *)(header + 12) } };
		packet->destination = (struct address){ 64, 0, { *(__u32 *)(header + 16) } };
		if (be16(header + 6) & 0x3fff)
			return FRAGMENT;
		packet->dscp = header[1] >> 2;
		udp = ip + (header[0] & 0xf) * 4;
		end = ip + be16(header + 2);
	} else if (type == 0x86dd) {
		header = bytes_at(ctx, ip, 40);
		if (!header || header[0] >> 4 != 6)
			return OTHER;
		packet->source = packet->destination = (struct address){ 160, 1 };
		__builtin_memcpy(packet->source.words, (__u32 *)(header + 8), 16);
		__builtin_memcpy(packet->destination.words, (__u32 *)(header + 24), 16);
		packet->dscp = be16(header) >> 6 & 0x3f;
		end = ip + 40 + be16(header + 4);
		int found = header[6] == UDP ? ip + 40 : skip_extension_headers(ctx, ip + 40, header[6]);
		if (found <= 0)
			return found ? FRAGMENT : OTHER;
		udp = found;
	} else {
		return OTHER;
	}

	header = bytes_at(ctx, udp, 8);
	if (!header)
		return OTHER;
	__u32 udp_len = be16(header + 4);
	if (end > len || udp_len < 8 || udp + udp_len > end)
		return OTHER;
	packet->source_port = be16(header);
	packet->destination_port = be16(header + 2);
	packet->payload = udp + 8;
	packet->payload_len = udp_len - 8;
	return DATAGRAM;
}
