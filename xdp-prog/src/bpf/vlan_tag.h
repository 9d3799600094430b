// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
// Recovers a VLAN tag that the driver keeps beside the frame, where an AF_XDP socket would lose it.
//
// Only a program that is bound to one device may ask for it, from Linux 6.8 on, so asking is a build of its own.
#pragma once

#include "parse.h"

// Its type is 0 if there is none.
struct vlan_tag {
	__be16 type;
	__u16 control;
};

#if READS_STRIPPED_TAG
extern int bpf_xdp_metadata_rx_vlan_tag(const struct xdp_md *ctx, __be16 *type, __u16 *control) __ksym;
#endif

static __always_inline struct vlan_tag stripped_tag(struct xdp_md *ctx)
{
#if READS_STRIPPED_TAG
	struct vlan_tag tag = {};
	if (!bpf_xdp_metadata_rx_vlan_tag(ctx, &tag.type, &tag.control))
		return tag;
#endif
	return (struct vlan_tag){};
}

// Puts the tag into the frame, or changes nothing and returns 0. The kernel would add it again to a frame that passes.
static __always_inline int restore_tag(struct xdp_md *ctx, struct vlan_tag tag)
{
	if (bpf_xdp_adjust_head(ctx, -TAG_LEN))
		return 0;
	__u32 *words = (__u32 *)bytes_at(ctx, 0, 16);
	if (words) {
		// The MAC addresses move forward, and the tag goes behind them.
		words[0] = words[1];
		words[1] = words[2];
		words[2] = words[3];
		*(struct vlan_tag *)(words + 3) = (struct vlan_tag){ tag.type, bpf_htons(tag.control) };
	}
	return 1;
}
