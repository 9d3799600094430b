// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
// A RADIUS message's attributes, as the engine's rules/protocol/radius.rs reads them.
#pragma once

#include "../search.h"

#define RADIUS_LENGTH_FIELD 2
#define RADIUS_HEADER 20
#define RADIUS_ATTRIBUTE_HEADER 2

static long radius_attribute_step(__u32 step, struct loop_context *context)
{
	struct classifier_state *state = context->state;
	const struct FieldCheck *check = &state->check;
	__u32 at = state->at;
	__u32 start = at + RADIUS_ATTRIBUTE_HEADER;
	__u32 end = at + payload_u8(state, at + 1);
	if (end < start || end > state->end)
		return LOOP_BREAK;
	state->at = end;
	if (state->found || payload_u8(state, at) != check->field.offset)
		return LOOP_CONTINUE;
	if (check->field.kind == PACKET_FIELD_RADIUS_TEXT) {
		state->found = pattern_is_in(state, start, end);
	} else {
		__u64 number = payload_be64(state, start) >> 32;
		state->found = end - start == 4 && number - check->low <= check->high - check->low;
	}
	return LOOP_CONTINUE;
}

// Runs `check`. Any pattern of it is loaded.
static __always_inline int has_radius_attribute(struct classifier_state *state)
{
	if (!has_bytes(state, RADIUS_HEADER))
		return 0;
	state->at = RADIUS_HEADER;
	state->end = payload_be16(state, RADIUS_LENGTH_FIELD);
	state->found = 0;
	if (!has_bytes(state, state->end))
		return 0;
	WALK(state, MAX_ELEMENTS, radius_attribute_step);
	return state->found && state->at == state->end;
}
