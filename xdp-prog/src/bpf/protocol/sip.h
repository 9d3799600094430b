// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
// A SIP message's Request-URI and headers, as the engine's rules/protocol/sip.rs reads them.
#pragma once

#include "name_hash.h"

#define LOWER_CASE 0x20
// Texts as big-endian numbers: "SIP/2.0 ", " SIP/2.0", "sip:", "sips:" and "tel:".
#define SIP_RESPONSE_START 0x5349502f322e3020ull
#define SIP_REQUEST_END 0x205349502f322e30ull
#define SCHEME_SIP 0x7369703aull
#define SCHEME_SIPS 0x736970733aull
#define SCHEME_TEL 0x74656c3aull

_Static_assert((MAX_ELEMENTS & (MAX_ELEMENTS - 1)) == 0, "a mask bounds the index of a line");

static __always_inline __u32 sip_line_end(struct classifier_state *state, __u32 line)
{
	__u64 index = line;
	barrier_var(index);
	return state->sip.ends[index & (MAX_ELEMENTS - 1)];
}

// Which byte is the first that `zero_bytes` has found.
static __always_inline __u32 first_marked_byte(__u64 marks)
{
	return ((marks & -marks) >> 7) * 0x0001020304050607ull >> 56;
}

// Moves on eight bytes, or to the next line. `end` is where the present line starts.
static long sip_index_step(__u32 step, struct loop_context *context)
{
	struct classifier_state *state = context->state;
	__u64 line_feeds = zero_bytes(payload_le64(state, state->at) ^ '\n' * EVERY_BYTE);
	__u32 at = state->at + (line_feeds ? first_marked_byte(line_feeds) : 7);
	if (at >= state->loaded_len)
		return LOOP_BREAK;
	state->at = at + 1;
	if (!line_feeds)
		return LOOP_CONTINUE;
	__u32 start = state->end;
	__u64 line = state->sip.count;
	barrier_var(line);
	if (line >= MAX_ELEMENTS || (line && at == start + (payload_u8(state, start) == '\r'))) {
		state->sip.may_go_on = 0;
		return LOOP_BREAK;
	}
	state->sip.ends[line] = at;
	state->sip.count = line + 1;
	state->end = at + 1;
	return LOOP_CONTINUE;
}

// Finds the lines, unless they are known, and says whether there is any.
__noinline int index_sip_lines(void)
{
	struct classifier_state *state = array_get(&scratches, 0);
	if (!state)
		return 0;
	if (!state->sip.are_known) {
		state->sip.are_known = 1;
		state->sip.may_go_on = state->loaded_len < state->payload_len;
		state->sip.count = 0;
		state->at = 0;
		state->end = 0;
		WALK(state, MAX_MESSAGE, sip_index_step);
	}
	state->needs_more |= !state->sip.count && state->sip.may_go_on;
	return state->sip.count > 0;
}

// Where a request's URI ends, or -1 if the first line is not a request's.
static __always_inline int sip_uri_end(struct classifier_state *state)
{
	__u32 end = state->sip.ends[0];
	end -= end && payload_u8(state, end - 1) == '\r';
	return end >= 8 && payload_be64(state, end - 8) == SIP_REQUEST_END ? end - 8 : -1;
}

// Moves on eight bytes, or stops at one of the three that `kind` has.
static long find_step(__u32 step, struct loop_context *context)
{
	struct classifier_state *state = context->state;
	__u64 word = payload_le64(state, state->at);
	__u64 marks = 0;
	for (int i = 0; i < 3; i++)
		marks |= zero_bytes(word ^ (state->kind >> 8 * i & 0xff) * EVERY_BYTE);
	state->at += marks ? first_marked_byte(marks) : 8;
	return marks ? LOOP_BREAK : LOOP_CONTINUE;
}

#define ANY_OF(one, two, three) (one | two << 8 | three << 16)
#define ONLY(byte) ANY_OF(byte, byte, byte)

// Where the first of the `wanted` bytes is, from `start` on; or `end`, if that comes first.
__noinline int find_any(__u32 start, __u32 end, __u32 wanted)
{
	struct classifier_state *state = array_get(&scratches, 0);
	if (!state || start >= end)
		return end;
	state->at = start;
	state->kind = wanted;
	WALK(state, (end - start + 7) / 8, find_step);
	return state->at < end ? state->at : end;
}

__noinline int read_sip_user(void)
{
	struct classifier_state *state = array_get(&scratches, 0);
	if (!state || !index_sip_lines())
		return 0;
	int uri_end = sip_uri_end(state);
	if (uri_end < 0)
		return 0;
	__u32 start = find_any(0, uri_end, ONLY(' ')) + 1;
	__u64 scheme = lower_case(payload_be64(state, start));
	__u32 is_tel = scheme >> 32 == SCHEME_TEL;
	if (is_tel || scheme >> 32 == SCHEME_SIP)
		start += 4;
	else if (scheme >> 24 == SCHEME_SIPS)
		start += 5;
	else
		return 0;
	__u32 end = find_any(start, uri_end, ANY_OF('@', ';', ':'));
	// Without an `@`, what follows `sip:` is the host.
	if (start > end || (!is_tel && find_any(end, uri_end, ONLY('@')) == uri_end))
		return 0;
	hash_name(state, start, end, 0);
	return 1;
}

static __always_inline int is_blank(__u8 byte)
{
	return byte == ' ' || byte == '\t';
}

// Where the value starts behind a name that ends at `at`, or 0 if no colon follows.
__noinline int behind_colon(__u32 at)
{
	struct classifier_state *state = array_get(&scratches, 0);
	for (__u32 blanks = 0; state && blanks <= MAX_BLANKS; blanks++) {
		__u8 byte = payload_u8(state, at + blanks);
		if (!is_blank(byte))
			return byte == ':' ? at + blanks + 1 : 0;
	}
	return 0;
}

// Where the value starts, or 0 if the line at `start` does not have the wanted header.
static __always_inline __u32 sip_value_start(struct classifier_state *state, __u32 start)
{
	struct SearchPattern *name = &state->sip.name;
	__u32 initial = payload_u8(state, start) | LOWER_CASE;
	__u32 value = 0;
	if (initial == (name->text[0] | LOWER_CASE) && is_pattern_at(state, name, start))
		value = behind_colon(start + name->len);
	if (!value && initial == state->check.field.offset)
		value = behind_colon(start + 1);
	return value;
}

// Looks at one line after the first. `kind` says whether it belongs to the wanted header.
static long sip_header_step(__u32 step, struct loop_context *context)
{
	struct classifier_state *state = context->state;
	__u32 start = sip_line_end(state, step) + 1;
	if (!is_blank(payload_u8(state, start))) {
		start = sip_value_start(state, start);
		state->kind = start;
	}
	if (!state->kind || !pattern_is_in(state, start, sip_line_end(state, step + 1)))
		return LOOP_CONTINUE;
	state->found = 1;
	return LOOP_BREAK;
}

// Runs `check`, whose two patterns are loaded.
static __always_inline int has_sip_header(struct classifier_state *state)
{
	if (!index_sip_lines() || (payload_be64(state, 0) != SIP_RESPONSE_START && sip_uri_end(state) < 0))
		return 0;
	state->kind = 0;
	state->found = 0;
	WALK(state, state->sip.count - 1, sip_header_step);
	state->needs_more |= !state->found && state->sip.may_go_on;
	return state->found;
}
