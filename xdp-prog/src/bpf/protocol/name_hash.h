// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
// The hash that stands for a name in a look-up key, as in the engine's rules/protocol.rs.
#pragma once

#include "../search.h"

static __always_inline __u64 lower_case(__u64 word)
{
	// Each sum carries into the top bit of the bytes that are that high.
	__u64 low_bits = word & 0x7f * EVERY_BYTE;
	__u64 from_a = low_bits + (0x80 - 'A') * EVERY_BYTE;
	__u64 beyond_z = low_bits + (0x7f - 'Z') * EVERY_BYTE;
	return word | (from_a & ~beyond_z & ~word & 0x80 * EVERY_BYTE) >> 2;
}

// `kind` says whether case is ignored.
static long hash_step(__u32 step, struct loop_context *context)
{
	struct classifier_state *state = context->state;
	__u32 left = state->end - state->at;
	__u64 word = payload_le64(state, state->at) << (left < 8 ? 64 - 8 * left : 0);
	__u64 hash = (state->field_value ^ (state->kind ? lower_case(word) : word)) * HASH_MULTIPLIER;
	hash = (hash ^ hash >> 32) * HASH_MULTIPLIER;
	state->field_value = hash ^ hash >> 32;
	state->at += 8;
	return LOOP_CONTINUE;
}

// Leaves the hash of a part of the payload in `field_value`.
static __always_inline void hash_name(struct classifier_state *state, __u32 start, __u32 end, __u32 ignore_case)
{
	state->at = start;
	state->end = end;
	state->kind = ignore_case;
	state->field_value = end - start;
	WALK(state, (end - start + 7) / 8, hash_step);
}
