// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
// Keeps what goes to a backend unranked within that backend's pace, as the engine's queue/unranked.rs does.
#pragma once

#include "maps.h"

// Pays for a message from the ranked messages' token bucket, if they have left enough or its own share is due.
static __always_inline int pay_from_pace(struct Policer *policer, __u32 len, __u64 now)
{
	__u64 cost = (policer->counts_bytes ? len : 1) * policer->nanos_per_unit >> POLICER_FRACTION_BITS;
	__u64 earliest = now - policer->reserve - policer->burst;
	if (policer->has_backlog || policer->paid_until + policer->reserve > now) {
		__u64 share_paid_until = policer->share_paid_until;
		if (share_paid_until > now)
			return 0;
		policer->share_paid_until = (share_paid_until > earliest ? share_paid_until : earliest) + UNRANKED_PARTS * cost;
	}
	// If a worker has paid meanwhile, it has brought the bucket up to date itself.
	__u64 paid_until = policer->paid_until;
	if (paid_until < earliest)
		__sync_val_compare_and_swap(&policer->paid_until, paid_until, earliest);
	__sync_fetch_and_add(&policer->paid_until, cost);
	return 1;
}

// Whether a message of `len` bytes may go to the kernel now.
__noinline int admit_unranked(__u32 backend, __u32 len)
{
	struct GlobalState *global = array_get(&shared, 0);
	__u64 index = backend;
	barrier_var(index);
	if (!global || index >= MAX_BACKENDS)
		return 1;
	struct Policer *policer = &global->policers[index];
	if (policer->window_used >= policer->window_limit) {
		__sync_fetch_and_add(&policer->window_refused, 1);
		return 0;
	}
	if (policer->nanos_per_unit && !pay_from_pace(policer, len, bpf_ktime_get_ns() + global->clock_offset))
		return 0;
	__sync_fetch_and_add(&policer->window_used, 1 + len / WINDOW_UNIT_BYTES);
	return 1;
}
