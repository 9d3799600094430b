// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
// A DNS server that costs next to nothing: it sends each IPv4 query back as an answer without records.

#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/udp.h>
#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#define DNS_PORT 53
#define IS_RESPONSE 0x8000

#define SWAP(a, b)                     \
	do {                           \
		typeof(a) first = (a); \
		(a) = (b);             \
		(b) = first;           \
	} while (0)

struct query {
	struct ethhdr ethernet;
	struct iphdr ip;
	struct udphdr udp;
	__be16 id;
	__be16 flags;
} __attribute__((packed));

SEC("xdp")
int answer(struct xdp_md *ctx)
{
	struct query *query = (void *)(long)ctx->data;
	if ((void *)(query + 1) > (void *)(long)ctx->data_end || query->ethernet.h_proto != bpf_htons(ETH_P_IP) ||
	    query->ip.protocol != IPPROTO_UDP || query->udp.dest != bpf_htons(DNS_PORT))
		return XDP_PASS;
	for (int i = 0; i < ETH_ALEN; i++)
		SWAP(query->ethernet.h_source[i], query->ethernet.h_dest[i]);
	SWAP(query->ip.saddr, query->ip.daddr);
	SWAP(query->udp.source, query->udp.dest);
	query->flags |= bpf_htons(IS_RESPONSE);
	__u32 sum = (__u16)~query->udp.check + bpf_htons(IS_RESPONSE);
	query->udp.check = ~(sum + (sum >> 16));
	return XDP_TX;
}

// A veth takes what its peer sends back only if it has a program too.
SEC("xdp")
int pass(struct xdp_md *ctx)
{
	return XDP_PASS;
}

char LICENSE[] SEC("license") = "Dual MIT/GPL";
