// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
// Remembers what became of first fragments, so that the later ones, which have no ports, can follow them.
//
// The workers read the same table, in ../fragment_table.rs. It has a fixed size, and the newer entry wins.
#pragma once

#include "maps.h"
#include "parse.h"

// The first fragment has not come, or was steered while there was room to spare.
#define FATE_NOT_NOTED (-1)

static __always_inline __u64 mix_in(__u64 hash, __u64 word)
{
	hash = (hash ^ word) * HASH_MULTIPLIER;
	return hash ^ hash >> 32;
}

// It is never 0, which marks an empty slot.
static __always_inline __u64 datagram_tag(const struct GlobalState *global, const struct packet *packet)
{
	__u64 vlans = (packet->tags > 0 ? packet->vlan : 0) | (packet->tags > 1 ? packet->inner_vlan : 0) << 12;
	__u64 hash = mix_in(global->fragment_seed, vlans << 32 | packet->fragment_id);
	for (int i = 0; i < 4; i++)
		hash = mix_in(hash, (__u64)packet->source.address[i] << 32 | packet->destination.address[i]);
	return hash | 1;
}

static __always_inline struct FragmentBucket *bucket_of(__u64 tag)
{
	return array_get(&fragments, (tag >> 32) % FRAGMENT_BUCKETS);
}

static __always_inline __u16 present_second(void)
{
	return bpf_ktime_get_coarse_ns() >> FRAGMENT_CLOCK_SHIFT;
}

// `fate` is a port that it passed on, FATE_DROPPED or FATE_STEERED. FATE_NOT_NOTED only forgets an earlier datagram.
__noinline int note_first_fragment(const struct packet *packet, int fate)
{
	struct GlobalState *global = array_get(&shared, 0);
	if (!global || !packet)
		return 0;
	__u64 tag = datagram_tag(global, packet);
	struct FragmentBucket *bucket = bucket_of(tag);
	if (!bucket)
		return 0;
	for (int i = 0; i < FRAGMENT_WAYS; i++)
		if (bucket->slots[i].tag == tag)
			bucket->slots[i].tag = 0;
	if (fate == FATE_NOT_NOTED)
		return 0;

	// What passes has slots of its own, so that a flood that is shed or policed cannot push it out.
	struct FragmentSlot *slot = fate < MAX_PORTS ? &bucket->slots[0] : &bucket->slots[2];
	__u16 now = present_second();
	__u16 first_age = now - slot[0].second;
	__u16 second_age = now - slot[1].second;
	if (slot[0].tag && (!slot[1].tag || second_age > first_age || (second_age == first_age && tag & 2)))
		slot++;
	slot->balance = packet->fragment_balance;
	slot->second = now;
	slot->fate = fate;
	slot->tag = tag;
	return 0;
}

// What became of a later fragment's first, or FATE_NOT_NOTED. The datagram is forgotten once all of it has come.
__noinline int follow_first_fragment(const struct packet *packet)
{
	struct GlobalState *global = array_get(&shared, 0);
	if (!global || !packet)
		return FATE_NOT_NOTED;
	__u64 tag = datagram_tag(global, packet);
	struct FragmentBucket *bucket = bucket_of(tag);
	for (int i = 0; bucket && i < FRAGMENT_WAYS; i++) {
		struct FragmentSlot *slot = &bucket->slots[i];
		if (slot->tag != tag || (__u16)(present_second() - slot->second) > FRAGMENT_MEMORY_SECONDS)
			continue;
		int fate = slot->fate;
		if (__sync_add_and_fetch(&slot->balance, packet->fragment_balance) == 0)
			slot->tag = 0;
		return fate;
	}
	return FATE_NOT_NOTED;
}
