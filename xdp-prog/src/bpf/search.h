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

static __always_inline int is_pattern_at(struct classifier_state *state, struct SearchPattern *pattern, __u32 at)
{
	__u64 *text = (__u64 *)pattern->text;
	__u64 *mask = (__u64 *)pattern->mask;
	__u64 differs = 0;
	for (int i = 0; i < MAX_KEY / 8; i++)
		differs |= (payload_u64(state, at + 8 * i) & mask[i]) ^ text[i];
	return !differs;
}

// Whether the pattern starts at one of the eight positions from `first`.
static __always_inline int pattern_starts_near(struct classifier_state *state, __u32 first)
{
	for (__u32 step = 0; step < 8 && first + step < state->search_end; step++)
		if (is_pattern_at(state, &state->pattern, first + step))
			return 1;
	return 0;
}

// A byte for each of the eight positions from `first`: zero if the pattern's byte number `probe` matches there.
static __always_inline __u64 probe_mismatches(struct classifier_state *state, __u32 first, __u32 probe)
{
	__u64 payload = payload_u64(state, first + probe);
	__u64 masked = payload & state->pattern.mask[probe & (MAX_KEY - 1)] * EVERY_BYTE;
	return masked ^ state->pattern.text[probe & (MAX_KEY - 1)] * EVERY_BYTE;
}

// Not 0 if a byte is zero. Its lowest bit is then the top one of the lowest such byte.
static __always_inline __u64 zero_bytes(__u64 word)
{
	return (word - EVERY_BYTE) & ~word & 0x80 * EVERY_BYTE;
}

static long search_step(__u32 step, struct loop_context *context)
{
	struct classifier_state *state = context->state;
	__u32 first = state->search_start + 8 * step;
	__u64 mismatches = probe_mismatches(state, first, state->pattern.probes[0]) |
			   probe_mismatches(state, first, state->pattern.probes[1]);
	if (!zero_bytes(mismatches) || !pattern_starts_near(state, first))
		return LOOP_CONTINUE;
	state->search_found = 1;
	return LOOP_BREAK;
}

// Copies a pattern out of the table.
static __always_inline int load_pattern(struct loop_context *context, struct SearchPattern *pattern, __u32 number)
{
	for (__u32 i = 0; i < PATTERN_CELLS; i++) {
		__u32 index = context->state->offsets.patterns + PATTERN_CELLS * number + i;
		struct cell *cell = array_get(context->table, index);
		if (!cell)
			return 0;
		((struct cell *)pattern)[i] = *cell;
	}
	return 1;
}

// Whether the loaded pattern lies between two places in the payload.
static __always_inline int pattern_is_in(struct classifier_state *state, __u32 start, __u32 end)
{
	if (!state->pattern.len)
		return 1;
	if (end < start + state->pattern.len)
		return 0;
	state->search_start = start;
	state->search_end = end - state->pattern.len + 1;
	state->search_found = 0;
	WALK(state, (state->search_end - start + 7) / 8, search_step);
	return state->search_found;
}

// Runs a check of PACKET_FIELD_CONTAINS, whose pattern is loaded.
static __always_inline int payload_contains(struct classifier_state *state, const struct FieldCheck *check)
{
	__u32 within = check->field.offset < state->payload_len ? check->field.offset : state->payload_len;
	if (pattern_is_in(state, 0, within < state->loaded_len ? within : state->loaded_len))
		return 1;
	state->needs_more = within > state->loaded_len && within >= state->pattern.len;
	return 0;
}
