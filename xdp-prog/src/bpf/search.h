// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
// Looks for a text anywhere in the payload, eight positions at a step, as the engine's rules/search.rs does.
#pragma once

#include "classifier_state.h"

// Multiplying a byte by this repeats it in all eight.
#define EVERY_BYTE 0x0101010101010101ull
#define PATTERN_CELLS ((__u32)sizeof(struct SearchPattern) / CELL_SIZE)
_Static_assert((MAX_KEY & (MAX_KEY - 1)) == 0, "a mask bounds the index of a probe");

// For copying a cell by whole words.
struct cell {
	__u64 words[CELL_SIZE / 8];
};

// Whether the pattern starts at one of the eight positions from `first`.
__noinline int pattern_starts_near(__u32 first)
{
	struct classifier_state *state = array_get(&scratches, 0);
	for (__u32 step = 0; state && step < 8 && first + step < state->search_positions; step++) {
		__u64 *text = (__u64 *)state->pattern.text;
		__u64 *mask = (__u64 *)state->pattern.mask;
		__u64 differs = 0;
		for (int i = 0; i < MAX_KEY / 8; i++)
			differs |= (payload_u64(state, first + step + 8 * i) & mask[i]) ^ text[i];
		if (!differs)
			return 1;
	}
	return 0;
}

// A byte for each of the eight positions from `first`: zero if the pattern's byte number `probe` matches there.
static __always_inline __u64 probe_mismatches(struct classifier_state *state, __u32 first, __u32 probe)
{
	__u64 payload = payload_u64(state, first + probe);
	__u64 masked = payload & state->pattern.mask[probe & (MAX_KEY - 1)] * EVERY_BYTE;
	return masked ^ state->pattern.text[probe & (MAX_KEY - 1)] * EVERY_BYTE;
}

static __always_inline int has_zero_byte(__u64 word)
{
	return ((word - EVERY_BYTE) & ~word & 0x80 * EVERY_BYTE) != 0;
}

static long search_step(__u32 step, struct loop_context *context)
{
	struct classifier_state *state = context->state;
	__u32 first = 8 * step;
	__u64 mismatches = probe_mismatches(state, first, state->pattern.probes[0]) |
			   probe_mismatches(state, first, state->pattern.probes[1]);
	if (!has_zero_byte(mismatches) || !pattern_starts_near(first))
		return LOOP_CONTINUE;
	state->search_found = 1;
	return LOOP_BREAK;
}

// Runs a check of PACKET_FIELD_CONTAINS.
static __always_inline int payload_contains(struct loop_context *context, const struct FieldCheck *check)
{
	struct classifier_state *state = context->state;
	__u32 within = check->field.offset < state->payload_len ? check->field.offset : state->payload_len;
	if (within < check->field.min_payload_len)
		return 0;
	if (within > state->loaded_len) {
		// Unless the text is found in the part that is here.
		state->needs_more = 1;
		within = state->loaded_len;
		if (within < check->field.min_payload_len)
			return 0;
	}
	for (__u32 i = 0; i < PATTERN_CELLS; i++) {
		struct cell *cell = array_get(context->table, state->offsets.patterns + PATTERN_CELLS * check->low + i);
		if (!cell)
			return 0;
		((struct cell *)&state->pattern)[i] = *cell;
	}
	state->search_positions = within - check->field.min_payload_len + 1;
	state->search_found = 0;
	struct loop_context inner = *context;
	bpf_loop((state->search_positions + 7) / 8, search_step, &inner, 0);
	if (state->search_found)
		state->needs_more = 0;
	return state->search_found;
}
